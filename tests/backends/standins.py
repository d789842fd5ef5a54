"""Stand-ins for each flash-attn release: its exact parameter lists and return shapes, over real attention.

They keep each release's quirks (+inf for a row with no key, unwritten gradients) and reject what it would.
"""

import collections
import math
import types

import torch

from scripts.support import oracle
from seqpar_kernels import patterns

VARLEN = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
GRADS = "dout, q, k, v, out, softmax_lse"


def optional(names):
    return ", ".join(f"{name.strip()}=None" for name in names.split(","))


def _check(a):
    q, k, v = a["q"], a["k"], a["v"]
    assert q.dtype in (torch.float16, torch.bfloat16) and q.numel() and k.numel()
    assert all(x.stride(-1) == 1 and x.shape[-1] % 8 == 0 and x.shape[-1] <= 256 for x in (q, k, v))
    assert q.shape[-1] == v.shape[-1] or (a["mla"] and (q.shape[-1], v.shape[-1]) == (192, 128))
    assert not a.get("dropout_p") and not a.get("softcap")
    assert isinstance(a["softmax_scale"], float) and (q.ndim == 3) == (a.get("cu_seqlens_q") is not None)
    options = {"scale": a["softmax_scale"], "causal": a["causal"] if "causal" in a else a["is_causal"]}
    limits = a.get("window_size") or (a.get("window_size_left"), a.get("window_size_right"))
    longest = a.get("max_seqlen_k") or k.shape[-3]
    limits = [n if n is not None and 0 <= n < longest else None for n in limits]  # FA2 drops one that large
    return options | {"pattern": patterns.window(*limits)}


def _tiles(lists, others):
    """The map that FA4's lists of full tiles stand for."""
    assert lists.block_size == (128, 128) and not lists.mask_block_cnt.any()
    assert lists.full_block_cnt.dtype == lists.full_block_idx.dtype == torch.int32
    listed = torch.arange(lists.full_block_idx.shape[3]) < lists.full_block_cnt[..., None]
    assert (lists.full_block_idx.diff(dim=3)[listed[..., 1:]] > 0).all()
    return ((lists.full_block_idx[..., None] == torch.arange(-(-others // 128))) & listed[..., None]).any(3)


def _sequences(a):
    """Indices that give each (1, tokens, heads, dim) batch of q and of k, or the whole of a dense one."""
    if a["q"].ndim == 4:
        return [(..., ...)]
    assert a["cu_seqlens_q"].dtype == a["cu_seqlens_k"].dtype == torch.int32
    q_ends, k_ends = a["cu_seqlens_q"].tolist(), a["cu_seqlens_k"].tolist()
    assert a["cu_seqlens_q"].diff().max() <= a["max_seqlen_q"] and a["cu_seqlens_k"].diff().max() <= a["max_seqlen_k"]
    return [((None, slice(*q_ends[i : i + 2])), (None, slice(*k_ends[i : i + 2]))) for i in range(len(q_ends) - 1)]


def attend(a):
    options = _check(a)
    if a.get("block_sparse_tensors"):
        options["pattern"] = patterns.tiles(_tiles(a["block_sparse_tensors"], a["k"].shape[1]))
    parts = [oracle.exact(a["q"][rows], a["k"][keys], a["v"][keys], **options) for rows, keys in _sequences(a)]
    out, lse = torch.cat([p[0] for p in parts], 1), torch.cat([p[1] for p in parts], 2)
    out, lse = out.to(a["q"].dtype).contiguous(), lse.float().masked_fill(lse == -math.inf, math.inf)
    return (out, lse) if a["q"].ndim == 4 else (out[0], lse[0])


def run_backward(a):
    """From the given out and lse, as the real kernels do, and not from its own forward pass."""
    options, lse = _check(a), a["softmax_lse"] if "softmax_lse" in a else a["lse"]
    if a.get("block_sparse_tensors"):
        options["pattern"] = patterns.tiles(_tiles(a["block_sparse_tensors"], a["q"].shape[1]).mT)
    assert lse.is_contiguous() and lse.dtype == torch.float32 and not (lse == -math.inf).any()
    for rows, keys in _sequences(a):
        with torch.enable_grad():
            q, k, v = (x.detach().double().requires_grad_() for x in (a["q"][rows], a["k"][keys], a["v"][keys]))
            dout, merged = a["dout"][rows].double(), lse if lse.ndim == 3 else lse[None, :, rows[1]]
            out, own = oracle.exact(q, k, v, **options)
            delta = (dout * a["out"][rows]).sum(3).transpose(1, 2)
            loss = ((own - merged).exp() * ((out * dout).sum(3).transpose(1, 2) - delta)).sum()
            a["dq"][rows], a["dk"][keys], a["dv"][keys] = torch.autograd.grad(loss, (q, k, v))
    return a["dq"], a["dk"], a["dv"], None


def module(mla=False, custom_ops=False, **functions):
    """`functions` maps each name to its parameter list and its body, which gets the arguments as a dict."""
    result = types.ModuleType("standin")
    for name, (parameters, body) in functions.items():
        function = eval(f"lambda {parameters}: body(locals() | {{'mla': {mla}}})", {"body": body})
        setattr(result, name, _CustomOp(function) if custom_ops else function)
    return result


class _CustomOp:
    def __init__(self, function):
        self._init_fn = function

    def __call__(self, *args, **kwargs):
        return self._init_fn(*args, **kwargs)


def fa2(version):
    old = version.startswith("2.6")
    window = "window_size" if old else "window_size_left, window_size_right"
    options = f"dropout_p, softmax_scale, causal, {window}, softcap, alibi_slopes"
    rest = optional(f"{window}, softcap, alibi_slopes, return_softmax, block_table, leftpad_k, seqused_k")

    def forward(a):
        out, lse = attend(a)
        return (out, a["q"], a["k"], a["v"], out, lse, None, None) if old else (out, lse, None, None)

    def backward(a):
        return run_backward(a) if old else run_backward(a)[3]

    package = types.ModuleType("flash_attn")
    package.__version__ = version
    interface = module(
        custom_ops=not old,
        _flash_attn_forward=(f"q, k, v, {options}, return_softmax", forward),
        _flash_attn_varlen_forward=(f"q, k, v, {VARLEN}, dropout_p, softmax_scale, causal, {rest}", forward),
        _flash_attn_backward=(f"{GRADS}, dq, dk, dv, {options}, deterministic, rng_state=None", backward),
        _flash_attn_varlen_backward=(
            f"{GRADS}, dq, dk, dv, {VARLEN}, {options}, deterministic, rng_state=None",
            backward,
        ),
    )
    return {"flash_attn": package, "flash_attn.flash_attn_interface": interface}


def fa3(era):
    """ "2.7.4" returns (out, lse) from its public function, "2.8.3" out alone, and "custom ops" either by a flag."""
    new, oldest = era == "custom ops", era == "2.7.4"
    inputs = (
        f"k_new, v_new, {'qv, ' * (not oldest)}{'out_' if new else 'out'}, cu_seqlens_q, cu_seqlens_k, "
        "cu_seqlens_k_new, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, page_table, kv_batch_idx, leftpad_k, "
        "rotary_cos, rotary_sin, "
        f"{'seqlens_rotary, ' * (not oldest)}q_descale, k_descale, v_descale, softmax_scale, causal"
    )
    saved = "cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k, max_seqlen_q, max_seqlen_k, dq, dk, dv, softmax_scale, "
    saved += "is_causal" if new else "causal"
    window = ("window_size_left, window_size_right" if new else "window_size") + ", sink_token_length" * oldest
    tuning = f"{window}, softcap" if oldest else f"{window}, attention_chunk, softcap"
    tuning += f", rotary_interleaved, {'scheduler_metadata, ' * (not oldest)}num_splits, pack_gqa, sm_margin"
    given = optional if new else str
    return module(
        mla=True,
        custom_ops=new,
        _flash_attn_forward=(f"q, k, v, {given(inputs)}, {optional(tuning)}", lambda a: (*attend(a), None, None)),
        _flash_attn_backward=(
            f"{GRADS}, {given(saved)}, {optional(f'{window}, softcap, deterministic, sm_margin')}",
            lambda a: run_backward(a)[3] if new else run_backward(a),
        ),
    )


def fa4(release):
    """ "early" returns two values and has no `qv`; "bundled" is the copy in flash-attn 2.8.3, with no return_lse."""
    lengths = "cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k"
    forward = f"{'qv, ' * (release == 'late')}{lengths}, page_table, softmax_scale, causal, softcap, window_size_left, "
    forward += "window_size_right, learnable_sink, num_splits, pack_gqa, score_mod, mask_mod, block_sparse_tensors"
    backward = (
        f"softmax_scale, causal, softcap, window_size_left, window_size_right, {lengths}, deterministic, dq, dk, dv"
    )

    def run(a):
        out, lse = attend(a)
        return (out, lse if a["return_lse"] else None, None, None, None)[: 5 if release == "late" else 2]

    interface = module(
        mla=True,
        _flash_attn_fwd=(f"q, k, v, {optional(forward + ', return_lse, out, lse' * (release != 'bundled'))}", run),
        _flash_attn_bwd=(
            f"q, k, v, out, dout, lse, {optional(backward)}, block_sparse_tensors=None",
            lambda a: run_backward(a)[:3],
        ),
    )
    fields = "mask_block_cnt mask_block_idx full_block_cnt full_block_idx cu_total_m_blocks offsets block_size"
    lists = types.SimpleNamespace(BlockSparseTensorsTorch=collections.namedtuple("Lists", fields, defaults=[None] * 5))
    return {"flash_attn.cute.interface": interface, "flash_attn.cute.block_sparsity": lists}


def vllm():
    def run(a):
        assert (a["cu_seqlens_k"] is None) != (a["seqused_k"] is None) and a["s_aux"] is None
        out, lse = attend(a | {"mla": a["fa_version"] == 3})
        return (out, lse) if a["return_softmax_lse"] else out

    rest = "cu_seqlens_k, seqused_k, q_v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, "
    rest += "deterministic, return_attn_probs, block_table, return_softmax_lse, out"
    fork = module(
        flash_attn_varlen_func=(
            f"q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, {optional(rest)}, fa_version=2, s_aux=None",
            run,
        ),
        is_fa_version_supported=("version", lambda a: a["version"] in (2, 3)),
    )
    return {"vllm.vllm_flash_attn": fork}


def hub():
    def get_kernel(a):
        assert (a["repo_id"], a["version"]) == ("kernels-community/flash-attn3", 1)
        return types.SimpleNamespace(flash_attn_interface=fa3("custom ops"))

    return {"kernels": module(get_kernel=("repo_id, revision=None, version=None", get_kernel))}


RELEASES = {
    "fa2 2.6": ("fa2", lambda: fa2("2.6.3")),
    "fa2 2.8": ("fa2", lambda: fa2("2.8.3.post1")),
    "fa3 2.7.4": ("fa3", lambda: {"flash_attn_interface": fa3("2.7.4")}),
    "fa3 2.8.3": ("fa3", lambda: {"flash_attn_interface": fa3("2.8.3")}),
    "fa3 custom ops": ("fa3", lambda: {"flash_attn_3.flash_attn_interface": fa3("custom ops")}),
    "fa3 hub": ("fa3_hub", hub),
    "fa4 early": ("fa4", lambda: fa4("early")),
    "fa4 late": ("fa4", lambda: fa4("late")),
    "fa2 vllm": ("fa2_vllm", vllm),
    "fa3 vllm": ("fa3_vllm", vllm),
}
