"""Replace the `forward` of Wan's blocks and attention with the fused functions of `block.py`, where they are
equivalent.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from seqpar_kernels.errors import UsageError
from seqpar_kernels.fused import operators
from seqpar_kernels.fused.linear import Fp8Input
from seqpar_kernels.optional import require

from .. import diffusers_private, torch_private
from ..models import origins
from . import block

Forward = Callable[..., Tensor]


def check_triton(option: str) -> None:
    """Refuse `option` by name unless Triton kernels can run here."""
    if not (torch.cuda.is_available() or operators.interpreted()):
        raise UsageError(f"{option} needs a GPU, or TRITON_INTERPRET=1")
    try:
        require("triton")
    except ImportError as error:
        raise UsageError(f"{option} needs Triton: {error}") from None


def is_exact(model: Any) -> bool:
    """Return whether the fused block gives this release of diffusers' result. It is checked once, on a small model.

    The block restates diffusers' code, which a release could change without renaming anything.
    """
    cls = next(cls for cls in reversed(type(model).__mro__) if cls.__name__ == "WanTransformer3DModel")
    return operators.passes_self_test("fused Wan block", cls, functools.partial(_check, cls))


@torch.no_grad()
def _check(cls: Any) -> None:
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 8, "text_dim": 8, "freq_dim": 8}
    with operators.seeded_generator():
        model = cls(in_channels=2, out_channels=2, num_layers=1, rope_max_seq_len=4, **sizes).float().eval()
        for parameter in model.parameters():  # some start as zeros or ones, which would hide their use
            parameter.normal_(std=0.3)
        latents, text = torch.randn(1, 2, 1, 4, 4), torch.randn(1, 2, 8)
        timesteps = 1000 * torch.rand(1), 1000 * torch.rand(1, 4)  # one for all tokens, and one for each
    expected = [model(latents, timestep, text).sample for timestep in timesteps]
    FusedNorms(model, on_any_device=True).attach()
    with operators.plain_versions():  # each kernel has a check of its own
        found = [model(latents, timestep, text).sample for timestep in timesteps]
    operators.assert_close(found, expected, torch.float32)


class FusedNorms:
    """Installs and removes the fused `forward`s of one Wan transformer. Each call checks again that fusing is safe."""

    def __init__(self, model: Any, on_any_device: bool = False) -> None:
        """With `on_any_device`, it also fuses where the operators can only run their plain versions."""
        self._on_any_device = on_any_device
        self.model, self.enabled = model, True
        self._replaced: list[tuple[nn.Module, Forward]] = []

    def explain(self) -> str:
        return ""

    def attach(self) -> None:
        self.enabled = True
        for module in self.model.modules():
            fused = {"WanTransformerBlock": _block, "WanAttention": _attention}.get(type(module).__name__)
            holder, name = diffusers_private.innermost_forward(module)
            if fused is not None and getattr(getattr(holder, name), "__func__", None) is type(module).forward:
                ours = functools.update_wrapper(functools.partial(fused, self, module), module.forward)
                setattr(holder, name, ours)
                self._replaced.append((module, ours))

    def detach(self) -> None:
        self.enabled = False  # this disables any `forward` that other code has since wrapped, and that we cannot remove
        for module, ours in self._replaced:
            holder, name = diffusers_private.innermost_forward(module)
            if getattr(holder, name) is not ours:
                continue
            if holder is module and name == "forward":
                del module.forward
            else:
                setattr(holder, name, type(module).forward.__get__(module))
        self._replaced = []

    def applies(self, module: nn.Module, x: Tensor) -> bool:
        """Return whether to fuse this call. Only eager inference is fused, since the compiler makes its own fusions."""
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type):
            return False
        runs = self._on_any_device or operators.triton_supports(x)
        runs = runs or (operators.interpreted() and x.dtype != torch.float64)
        return self.enabled and runs and _is_stock(type(module).forward) and not any(torch_private.global_hooks())


def _block(fusion: FusedNorms, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not torch.compiler.is_compiling() and len(args) == 4 and not kwargs and fusion.applies(self, args[0]):
        x, text, temb, rope = args
        if all(_is_plain(norm, "FP32LayerNorm", x) for norm in (self.norm1, self.norm2, self.norm3)) and (
            self.norm1.weight is None and self.norm2.bias is not None and self.norm3.weight is None
        ):
            gelu_in = _layer_for_gelu(self.ffn, x)
            fusions = block.Fusions(
                fp8_self_attention=_needs_only_fp8(fusion, self.attn1, x, None),
                fp8_cross_attention=_needs_only_fp8(fusion, self.attn2, x, text),
                fp8_feed_forward=gelu_in == "second" and _reads_only_fp8(self.ffn.net[0].proj),
                gelu_in=gelu_in,
            )
            return block.block(self, x, text, temb, rope, fusions)
    return type(self).forward(self, *args, **kwargs)


def _attention(fusion: FusedNorms, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not torch.compiler.is_compiling() and len(args) == 4 and not kwargs:
        x, text, mask, rope = args
        # Only the fused block passes an `Fp8Input`, and it has checked.
        if isinstance(x, Fp8Input) or (mask is None and _can_fuse_attention(fusion, self, x, text)):
            return block.attention(self, x, text, rope)
    return type(self).forward(self, *args, **kwargs)


def _can_fuse_attention(fusion: FusedNorms, attention: Any, x: Tensor, text: Tensor | None) -> bool:
    processor, norms = type(attention.processor), (attention.norm_q, attention.norm_k)
    return (
        fusion.applies(attention, x)
        and processor.__name__ == "WanAttnProcessor"
        and _is_stock(processor.__call__)
        and all(_is_plain(norm, "RMSNorm", x) and norm.weight is not None and norm.eps for norm in norms)
        and attention.add_k_proj is None  # Wan2.1's I2V attends to an image too
        and attention.is_cross_attention == (text is not None)
    )


def _needs_only_fp8(fusion: FusedNorms, attention: Any, x: Tensor, text: Tensor | None) -> bool:
    """Return whether nothing reads this attention's input but fp8 layers, so that its 16-bit form need not be made."""
    return (
        getattr(vars(attention).get("forward"), "func", None) is _attention
        and all(map(_reads_only_fp8, block.projections(attention)[0]))
        and not any(torch_private.hooks_of(attention))
        and _can_fuse_attention(fusion, attention, x, text)
    )


def _reads_only_fp8(layer: nn.Module) -> bool:
    return _is_quantized(layer) and block.takes_fp8_input(layer)


def _is_quantized(layer: nn.Module) -> bool:
    """Return whether this is one of seqpar's layers with an 8-bit matmul, and not a LoRA around one."""
    return getattr(layer, "applies_gelu", False) and not any(torch_private.hooks_of(layer))


def _layer_for_gelu(ffn: Any, x: Tensor) -> Literal["first", "second"] | None:
    """cuBLAS can apply GELU to the result of a 16-bit layer, and an 8-bit layer can apply it to its input."""
    if not (_is_plain(ffn, "FeedForward", x) and len(ffn.net) == 3 and _is_plain(ffn.net[0], "GELU", x)):
        return None
    gelu, dropout, second = ffn.net
    if gelu.approximate != "tanh":
        return None
    if _is_plain(gelu.proj, "Linear", x) and gelu.proj.bias is not None:
        return "first"
    drops_nothing = _is_plain(dropout, "Dropout", x) and not (dropout.training and dropout.p)
    return "second" if drops_nothing and _is_quantized(second) else None


def _is_plain(layer: nn.Module, name: str, x: Tensor) -> bool:
    """Return whether the layer is unmodified, has no hooks and has its weights on this device, so that its call can be
    skipped.
    """
    cls = type(layer)
    if cls.__name__ != name or not _is_stock(cls.forward) or "forward" in vars(layer):
        return False
    weights = torch_private.own_parameters(layer)
    ordinary = all(type(w) is nn.Parameter or torch_private.is_tracing_subclass(type(w)) for w in weights)
    return ordinary and all(w.device == x.device for w in weights) and not any(torch_private.hooks_of(layer))


@functools.lru_cache(maxsize=64)
def _is_stock(function: Any) -> bool:
    return origins.is_library(function, ("diffusers.models", "torch.nn.modules"))
