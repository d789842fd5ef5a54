"""Small models in the styles of three repositories whose attention is not SDPA, and flash-attn's public entries."""

import math
import sys
import types

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from scripts.model_zoo import randomise
from tests.backends import standins

HEADS, WIDTH = 4, 32
WORK = []  # the scores of each call of the stand-in kernels


class Kernel(torch.autograd.Function):
    """The stand-in kernels, which like the real ones take only tensors that have memory."""

    @staticmethod
    def forward(ctx, q, k, v, options):
        assert {type(x) for x in (q, k, v, options.get("cu_seqlens_k", q))} == {torch.Tensor}
        scale = options.pop("softmax_scale") or q.shape[-1] ** -0.5
        ctx.call = options | {"q": q, "k": k, "v": v, "softmax_scale": scale, "mla": False}
        WORK.append(q.numel() * k.shape[-3])
        out, ctx.call["softmax_lse"] = standins.attend(ctx.call)
        ctx.call["out"] = out.detach()
        return out, ctx.call["softmax_lse"].clone()

    @staticmethod
    def backward(ctx, dout, _):
        grads = {f"d{name}": torch.zeros_like(ctx.call[name]) for name in "qkv"}
        return standins.run_backward(ctx.call | grads | {"dout": dout})


def install_flash_attn(with_lse=False):
    """As `flash_attn`, or with `with_lse` as the early `flash_attn_interface`, which returns `(out, lse)`."""

    def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
        found = Kernel.apply(q, k, v, {"softmax_scale": softmax_scale, "causal": causal, "window_size": window_size})
        return found if with_lse else found[0]

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), deterministic=False,
    ):  # fmt: skip
        options = {name: x for name, x in locals().items() if name not in ("q", "k", "v", "with_lse")}
        found = Kernel.apply(q, k, v, options)
        return found if with_lse else found[0]

    package = types.ModuleType("flash_attn_interface" if with_lse else "flash_attn")
    package.flash_attn_func, package.flash_attn_varlen_func = flash_attn_func, flash_attn_varlen_func
    sys.modules[package.__name__] = package
    globals().update(flash=package, imported_varlen=flash_attn_varlen_func)  # both ways to import it
    return package.__name__


flash = imported_varlen = None


def ends(lengths):
    return F.pad(lengths.cumsum(0), (1, 0)).int()


def packed_attention(q, k, v, k_lengths=None):
    """A batch as one sequence, without the keys' padding."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    k_lengths = torch.full((batch,), keys) if k_lengths is None else k_lengths
    k, v = (torch.cat([sample[:n] for sample, n in zip(x, k_lengths)]).half() for x in (k, v))
    out = flash.flash_attn_varlen_func(
        q=q.flatten(0, 1).half(), k=k, v=v, cu_seqlens_q=ends(torch.full((batch,), queries)),
        cu_seqlens_k=ends(k_lengths), max_seqlen_q=queries, max_seqlen_k=keys, deterministic=False,
    )  # fmt: skip
    return (out[0] if isinstance(out, tuple) else out).unflatten(0, (batch, queries)).float()


def rotate(x, lengths):
    """Sample by sample, in complex numbers, leaving the padding alone."""
    rows = []
    for sample, n in zip(x, lengths):
        angles = torch.outer(torch.arange(n), torch.arange(x.shape[3] // 2) / 7).double()
        pairs = torch.view_as_complex(sample[:n].double().reshape(n, HEADS, -1, 2))
        turned = torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)[:, None]).flatten(2)
        rows.append(torch.cat([turned, sample[n:]]))
    return torch.stack(rows).float()


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.k = nn.Linear(WIDTH, WIDTH, bias=False)  # whose gradient would be all rounding

    def forward(self, x, context=None):
        context = x if context is None else context
        return [y.unflatten(2, (HEADS, -1)) for y in (self.q(x), self.k(context), self.v(context))]


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.text = nn.Conv3d(4, WIDTH, (1, 2, 2), (1, 2, 2)), nn.Linear(6, WIDTH)
        self.first, self.second = (nn.ModuleList(Projections() for _ in range(2)) for _ in range(2))
        self.head = nn.Linear(WIDTH, 4)
        randomise(self)


class WanStyle(Stack):
    """A list of clips, padded to one length; varlen for self-attention and for the text."""

    def forward(self, x, text):
        clips = [self.patches(clip[None]).flatten(2).transpose(1, 2) for clip in x]
        lengths = torch.tensor([clip.shape[1] for clip in clips])
        x = torch.cat([torch.cat([clip, clip.new_zeros(1, 108 - clip.shape[1], WIDTH)], 1) for clip in clips])
        text = self.text(text)
        for own, cross in zip(self.first, self.second):
            q, k, v = own(F.layer_norm(x, (WIDTH,)))
            q, k = (rotate(y, lengths.tolist()) for y in (q, k))
            x = x + own.o(packed_attention(q, k, v, lengths).flatten(2))
            x = x + cross.o(packed_attention(*cross(x, text)).flatten(2))
        return (self.head(x),)


class HunyuanStyle(Stack):
    """Joint attention, with two sequences a sample: the video with the real text, then the text's padding."""

    def forward(self, x, text):
        video, text = self.patches(x).flatten(2).transpose(1, 2), self.text(text)
        split, total = video.shape[1], video.shape[1] + text.shape[1]
        cu_seqlens = torch.tensor([0, split + 5, total, total + split + 2, 2 * total], dtype=torch.int32)
        for of_video, of_text in zip(self.first, self.second):
            q, k, v = (torch.cat(pair, 1).half() for pair in zip(of_video(video), of_text(text)))
            q, k, v = (y.view(2 * total, HEADS, -1) for y in (q, k, v))
            out = imported_varlen(q, k, v, cu_seqlens, cu_seqlens, total, total).view(2, total, WIDTH).float()
            video, text = video + of_video.o(out[:, :split]), text + of_text.o(out[:, split:])
        return (self.head(video),)


class CausalStyle(Stack):
    """Modulated by frame. Trained with a block-causal FlexAttention, padded to 128; run over a KV cache."""

    mask = None

    def forward(self, x, text, cache=None):
        frames, x = x.shape[2], self.patches(x).flatten(2).transpose(1, 2)
        tokens, gain = x.shape[1], self.text(text[:, :frames])[:, :, None]
        for layer, own in enumerate(self.first):
            q, k, v = own((x.unflatten(1, (frames, -1)) * (1 + gain)).flatten(1, 2))
            if cache is None:
                padding = q.new_zeros(len(q), math.ceil(tokens / 128) * 128 - tokens, *q.shape[2:])
                q, k, v = (torch.cat([y, padding], 1).transpose(1, 2) for y in (q, k, v))
                out = flex_attention(q, k, v, block_mask=self.block_mask(tokens // frames, q.shape[2]))
                out = out[:, :, :tokens].transpose(1, 2)
            else:
                kept, end = cache[layer], cache[layer]["end"].item() + tokens
                kept["k"][:, end - tokens : end], kept["v"][:, end - tokens : end] = k.detach(), v.detach()
                kept["end"].fill_(end)
                out = flash.flash_attn_func(q.half(), kept["k"][:, :end].half(), kept["v"][:, :end].half()).float()
            x = x + own.o(out.flatten(2))
        return (self.head(x),)

    def block_mask(self, size, length):
        if self.mask is None:
            self.mask = create_block_mask(
                lambda b, h, q, k: k // size <= q // size + h // 3, None, HEADS, length, length, "cpu"
            )
        return self.mask
