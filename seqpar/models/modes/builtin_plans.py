"""The plans for diffusers' transformers, and the calls that they cover.

A plan is here only while `scripts/bench_following.py --plans` shows it faster than following.

Cuts are placed on embedding layers where possible, because a cut on a block is lost when a cache skips that block, and
makes it compile separately from the other blocks. The plans exclude attention keyword arguments, which can carry masks
and IP-Adapter keys that no cut describes.
"""

import functools
import inspect
import itertools
import math
import numbers
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...torch_private import pytree
from ..plan import Cut, Join, Keys, Plan, stream_names

_BOTH = ("text", "image")
_OUT = [Join("proj_out", "image")]
_SELF = [Keys("transformer_blocks.*.attn1", "image")]
_JOINT = [Keys("*transformer_blocks.*.attn", _BOTH)]

_WAN = Plan(
    cuts=[
        Cut("", "image", argument="timestep", ndim=2, broadcast=True),  # TI2V-5B has a timestep for each token
        Cut("rope", "image"),
        Cut("patch_embedding", "image", dim=(2, 3, 4)),
    ],
    keys=[Keys("*blocks.*.attn1", "image")],
    joins=_OUT,
)

_FLUX2 = Plan(
    cuts=[
        Cut("", "image", argument="hidden_states"),
        Cut("", "text", argument="encoder_hidden_states"),
        Cut("", "image", argument="img_ids", dim=-2),
        Cut("", "text", argument="txt_ids", dim=-2),
    ],
    keys=_JOINT,
    joins=_OUT,
    unless=["joint_attention_kwargs", "kv_cache_mode"],
)

PLANS = {
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": replace(
        _WAN, cuts=[*_WAN.cuts, Cut("vace_patch_embedding", "image", dim=(2, 3, 4), prefix=True)]
    ),
    "Flux2Transformer2DModel": _FLUX2,
    "FluxTransformer2DModel": replace(
        _FLUX2,
        cuts=[
            *_FLUX2.cuts,
            Cut("", "image", argument="controlnet_block_samples"),
            Cut("", "image", argument="controlnet_single_block_samples"),
        ],
        unless=["joint_attention_kwargs"],
    ),
    "QwenImageTransformer2DModel": Plan(
        cuts=[
            Cut("", "image", argument="controlnet_block_samples"),
            Cut("pos_embed", "image", item=0, dim=0),
            Cut("pos_embed", "text", item=1, dim=0),
            Cut("transformer_blocks.0", "image", argument="hidden_states"),
            Cut("transformer_blocks.0", "text", argument="encoder_hidden_states"),
            Cut("transformer_blocks.*", "text", argument="encoder_hidden_states_mask"),
            Cut("transformer_blocks.*", _BOTH, argument="joint_attention_kwargs", dim=-1),  # diffusers 0.37's mask
            Cut("transformer_blocks.*", "image", argument="modulate_index"),
        ],
        keys=_JOINT,
        joins=_OUT,
        unless=["attention_kwargs"],
    ),
    "HunyuanVideo15Transformer3DModel": Plan(
        cuts=[
            Cut("rope", "image", dim=0),
            Cut("x_embedder", "image"),
            Cut("transformer_blocks.0", "text", argument="encoder_hidden_states"),
            Cut("transformer_blocks.*", "text", argument="attention_mask"),
        ],
        keys=[Keys("transformer_blocks.*.attn", _BOTH, pair_mask=True)],
        joins=_OUT,
    ),
    "CogVideoXTransformer3DModel": Plan(
        cuts=[
            Cut("", "image", argument="image_rotary_emb", dim=0),
            Cut("transformer_blocks.0", "image", argument="hidden_states"),
            Cut("transformer_blocks.0", "text", argument="encoder_hidden_states"),
        ],
        keys=[Keys("transformer_blocks.*.attn1", _BOTH)],
        joins=_OUT,
        unless=["attention_kwargs"],
    ),
    "LTXVideoTransformer3DModel": Plan(
        cuts=[
            Cut("", "image", argument="timestep", ndim=2, broadcast=True),
            Cut("rope", "image"),
            Cut("proj_in", "image"),
        ],
        keys=_SELF,
        joins=_OUT,
    ),
    "MochiTransformer3DModel": Plan(
        cuts=[
            Cut("time_embed", "text", item=1),  # after the prompt is pooled
            Cut("rope", "image", dim=0),
            Cut("transformer_blocks.0", "image", argument="hidden_states"),
            Cut("transformer_blocks.*", "text", argument="encoder_attention_mask"),
        ],
        keys=[Keys("transformer_blocks.*.attn1", None)],  # it drops padded text before attending
        joins=_OUT,
    ),
    "SD3Transformer2DModel": Plan(
        cuts=[
            Cut("", "image", argument="block_controlnet_hidden_states"),
            Cut("pos_embed", "image"),
            Cut("context_embedder", "text"),
        ],
        keys=[*_JOINT, Keys("transformer_blocks.*.attn2", "image")],  # SD3.5's attn2 is self-attention
        joins=_OUT,
        unless=["joint_attention_kwargs"],
    ),
    "PixArtTransformer2DModel": Plan(
        cuts=[Cut("pos_embed", "image")], keys=_SELF, joins=_OUT, unless=["attention_mask", "cross_attention_kwargs"]
    ),
    "DiTTransformer2DModel": Plan(
        cuts=[Cut("pos_embed", "image")],
        keys=_SELF,
        joins=[Join("proj_out_2", "image")],
        unless=["cross_attention_kwargs"],
    ),
}


# The numbers of dimensions that each tensor argument may have in a call that a plan covers.
_DIMENSIONS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("guidance", "class_labels", "additional_t_cond", "control_hidden_states_scale"), (0, 1)),
    **dict.fromkeys(("pooled_projections", "encoder_attention_mask", "encoder_hidden_states_mask"), (2,)),
    **dict.fromkeys(("encoder_attention_mask_2", "image_rotary_emb", "added_cond_kwargs", "timestep_cond"), (2,)),
    **dict.fromkeys(("encoder_hidden_states", "encoder_hidden_states_2", "encoder_hidden_states_image"), (3,)),
    **dict.fromkeys(("controlnet_block_samples", "controlnet_single_block_samples", "image_embeds"), (3,)),
    **dict.fromkeys(("block_controlnet_hidden_states", "video_coords"), (3,)),
    **dict.fromkeys(("img_ids", "txt_ids"), (2, 3)),
    **dict.fromkeys(("timestep_r", "ofs"), (1,)),
    "hidden_states": (3, 4, 5),
    "control_hidden_states": (5,),
    "timestep": (0, 1),
}


class BuiltInPlan(NamedTuple):
    """One of the plans in this file, with the check of which calls it covers."""

    plan: Plan

    def unsupported_reason(self, model: Any, given: dict[str, Any], ranks: int) -> str | None:
        """Return why the plan may not hold for this call of a stock model, or None.

        It is decided before the call starts.
        """
        if (reason := excluded_argument_reason(self.plan, given)) is not None:
            return reason
        by_token = {cut.argument: cut.ndim for cut in self.plan.cuts if cut.argument and cut.ndim}
        for name, value in given.items():
            allowed = (*_DIMENSIONS.get(name, ()), by_token.get(name))
            tensors = [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor)]
            if not is_plain_data(value) or any(x.ndim not in allowed for x in tensors):
                return f"its plan does not cover this `{name}`"
        latents, text = given.get("hidden_states"), given.get("encoder_hidden_states")
        needs_text = "encoder_hidden_states" in _parameters(type(model).forward)
        if not isinstance(latents, Tensor) or (needs_text and not isinstance(text, Tensor)):
            return "its plan needs `hidden_states` and `encoder_hidden_states`"
        cuts_text = any("text" in stream_names(cut.stream) for cut in self.plan.cuts)
        if _tokens(model.config, latents) < ranks or (cuts_text and given["encoder_hidden_states"].shape[1] < ranks):
            return "a stream has fewer tokens than the mesh has ranks"  # many models cannot reshape an empty shard
        return None


def _tokens(config: Any, latents: Tensor) -> int:
    if latents.ndim == 3:
        return latents.shape[1]
    patch = config.patch_size
    volume = math.prod(patch) if isinstance(patch, list | tuple) else patch**2 * (config.get("patch_size_t") or 1)
    return math.prod(latents.shape[1:]) // (config.in_channels * volume)


def built_in_for(model: nn.Module) -> BuiltInPlan | None:
    """Return the plan for the model's class or a base class, if there is one.

    It holds only while the model is stock.
    """
    found = (PLANS.get(cls.__name__) for cls in type(model).__mro__ if cls.__module__.startswith("diffusers."))
    return next((BuiltInPlan(plan) for plan in found if plan is not None), None)


@functools.lru_cache(maxsize=256)
def _parameters(forward: Any) -> list[str]:
    found = list(inspect.signature(forward).parameters.values())[1:]
    return [x.name for x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]


def arguments_by_name(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments as a dict by parameter name, in the order in which they were given."""
    known = itertools.chain(_parameters(type(model).forward), (f"argument {index}" for index in itertools.count()))
    return dict(zip(known, args)) | kwargs


def is_plain_data(value: Any) -> bool:
    """Return whether `value` holds only tensors, numbers, strings and None, so that a call cannot keep state in it."""
    return all(isinstance(x, Tensor | numbers.Number | str | None) for x in pytree.tree_leaves(value))


def excluded_argument_reason(plan: Plan, given: dict[str, Any]) -> str | None:
    """Return a reason if the call sets an argument that the plan lists under `unless`, and None otherwise."""
    for name in plan.unless:
        value = given.get(name)
        if isinstance(value, dict):  # diffusers passes the LoRA scale among the attention's keyword arguments
            value = next((x for key, x in value.items() if key != "scale" and x is not None), None)
        if value is not None:
            return f"its plan does not cover `{name}`"
    return None
