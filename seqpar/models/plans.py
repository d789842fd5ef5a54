"""The plans for diffusers' transformers.

Cuts sit on embedders where they can: a cut on a block is lost when that block is skipped, and makes it compile
apart from its siblings. Attention keyword arguments carry masks and IP-Adapter keys, which follow no cut.
"""

from dataclasses import replace

from torch import nn

from .plan import Cut, Join, Keys, Plan

_BOTH = ("text", "image")
_OUT = [Join("proj_out", "image")]
_SELF = [Keys("transformer_blocks.*.attn1", "image")]
_JOINT = [Keys("*transformer_blocks.*.attn", _BOTH)]

_WAN = Plan(
    cuts=[
        Cut("", "image", argument="timestep", ndim=2, broadcast=True),  # TI2V-5B has one a token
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
    "HunyuanVideoTransformer3DModel": Plan(
        # The model builds its [video, text] mask from whole lengths, after the text refiner.
        cuts=[
            Cut("rope", "image", dim=0),
            Cut("transformer_blocks.0", "image", argument="hidden_states"),
            Cut("transformer_blocks.0", "text", argument="encoder_hidden_states"),
            Cut("*transformer_blocks.*", ("image", "text"), argument="attention_mask", dim=3),
            Cut("*transformer_blocks.*", "image", argument="num_tokens", prefix=True),  # token-replace blocks only
        ],
        keys=_JOINT,
        joins=_OUT,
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
    "CosmosTransformer3DModel": Plan(
        cuts=[
            Cut("", "image", argument="block_controlnet_hidden_states"),
            Cut("rope", "image", dim=0),
            Cut("learnable_pos_embed", "image"),
            Cut("patch_embed", "image", dim=(1, 2, 3)),
            *(
                Cut(module, "image", argument=argument, ndim=3)  # timesteps given per frame
                for module in ("transformer_blocks.*", "norm_out")
                for argument in ("embedded_timestep", "temb")
            ),
        ],
        keys=_SELF,
        joins=_OUT,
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


def plan_for(model: nn.Module) -> Plan | None:
    """The plan for the class whose `forward` runs: a subclass with a forward of its own may do anything."""
    owner = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    return PLANS.get(owner.__name__) if owner.__module__.startswith("diffusers.") else None
