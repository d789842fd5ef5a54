"""What following costs the host for each block, eager and compiled, and which built-in plans are worth keeping.

Models are too small to keep a device busy, so a block's time is the host's. It is the difference between a deep model
and a shallow one, as one rank of 8 whose links hand back what was sent, taking the fastest of many calls. The
wrapped figures include the schedulers and their transfers.
"""

import argparse
import functools
import logging
import time
import timeit
import types
from collections.abc import Callable, Mapping, Sequence
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import seqpar
import seqpar_kernels
from seqpar.comm.base import Comm, SingleRankComm, Transfer
from seqpar.models.modes.builtin_plans import PLANS

if __package__:
    from . import model_zoo
else:
    import model_zoo

RANKS, SHALLOW, DEEP = 8, 2, 10
WAN = "WanTransformer3DModel"
H100 = 600e12  # FLOP/s that a block reaches in bfloat16
NVLINK = 300e9  # bytes/s

# (tokens, width) of each model's smallest common size
SIZES = {
    "WanTransformer3DModel": (32760, 1536),
    "WanVACETransformer3DModel": (32760, 1536),
    "Flux2Transformer2DModel": (4608, 3072),
    "FluxTransformer2DModel": (4608, 3072),
    "QwenImageTransformer2DModel": (7000, 3072),
    "HunyuanVideo15Transformer3DModel": (50000, 2048),
    "CogVideoXTransformer3DModel": (17776, 1920),
    "LTXVideoTransformer3DModel": (7392, 2048),
    "MochiTransformer3DModel": (44776, 3072),
    "SD3Transformer2DModel": (4429, 1536),
    "PixArtTransformer2DModel": (4096, 1152),
    "DiTTransformer2DModel": (1024, 1152),
}


class Loop(Comm):
    def all_to_all(self, send: Tensor, _: Sequence[int], receive: Tensor, __: Sequence[int]) -> Transfer[None]:
        receive.copy_(send) if send.shape == receive.shape else receive.zero_()
        return Transfer(lambda: None)

    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        return Transfer(lambda: None)


def one_rank() -> seqpar.Mesh:
    def connect(_: str, groups: list[list[int]]) -> Comm:
        return (
            Loop(0, len(groups[0]), torch.device("cpu")) if len(groups[0]) > 1 else SingleRankComm(torch.device("cpu"))
        )

    return seqpar.Mesh(torch.arange(RANKS).view(1, 1, 1, RANKS), 0, connect)


def runner(name: str, layers: int, way: str, compiled: bool) -> Callable[[], tuple[float, float]]:
    narrow = {"num_attention_heads": 8, "attention_head_dim": 6, "ffn_dim": 8} if name == WAN else {}
    narrow |= {"max_text_seq_length": 2 * model_zoo.WORDS} if name.startswith("CogVideoX") else {}
    model, inputs = model_zoo.build(name, num_layers=layers, **narrow), model_zoo.inputs(name)
    if name == WAN:  # one sample of 16 tokens
        inputs = {key: x[:1] for key, x in inputs.items()} | {"hidden_states": torch.randn(1, 4, 1, 8, 8)}
    elif "encoder_hidden_states" in inputs:  # one text token for each rank
        inputs |= {
            key: x.repeat_interleave(2, 1)
            for key, x in inputs.items()
            if key.startswith("encoder_") and x.shape[1] == model_zoo.WORDS
        }
        inputs |= {"txt_ids": inputs["txt_ids"].repeat(2, 1)} if "txt_ids" in inputs else {}
    if way != "unwrapped":
        handle = seqpar.parallelize(model, one_rank(), follow=way == "followed" or None)
        model(**inputs)
        assert (handle._components[0].last_mode.name == "followed") == (way == "followed")
    if compiled:
        model.compile_repeated_blocks(fullgraph=True)
    marks = [0.0, 0.0]
    if name == WAN:  # the modules just before and just after the blocks
        for index, register in enumerate(
            (model.condition_embedder.register_forward_hook, model.norm_out.register_forward_pre_hook)
        ):
            mark = functools.partial(lambda index, *_: marks.__setitem__(index, time.perf_counter()), index)
            mark.tokenwise = True
            register(mark)

    def run() -> tuple[float, float]:
        start = time.perf_counter()
        model(**inputs)
        total, blocks = time.perf_counter() - start, marks[1] - marks[0]
        return blocks, total - blocks

    return run


@torch.no_grad()
def block_milliseconds(name: str, ways: list[str], compiled: bool, rounds: int) -> dict[str, list[float]]:
    """For each way to run, a block's time inside the blocks and outside them. Only Wan's is told apart."""
    runs = {(way, layers): runner(name, layers, way, compiled) for way in ways for layers in (SHALLOW, DEEP)}
    times = [{key: run() for key, run in runs.items()} for _ in range(rounds)]

    def best(way: str, layers: int, part: int) -> float:
        return min(found[way, layers][part] for found in times)

    return {
        way: [1e3 * (best(way, DEEP, part) - best(way, SHALLOW, part)) / (DEEP - SHALLOW) for part in (0, 1)]
        for way in ways
    }


@torch.no_grad()
def attention_milliseconds(compiled: bool, rounds: int) -> float:
    """What a Wan block's two attentions cost on our schedulers and kernels, beyond torch's own."""
    mesh, (q, text) = one_rank(), (torch.randn(1, n, 8, 6) for n in (16, model_zoo.WORDS))

    def ours(q: Tensor) -> Tensor:
        q = seqpar.attention(q, q, q, mesh=mesh, lengths=[q.shape[1]] * RANKS)
        return seqpar_kernels.attention(q, text, text)[0]

    def torchs(q: Tensor) -> Tensor:
        q = F.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3)
        return F.scaled_dot_product_attention(q, *[text.transpose(1, 2)] * 2)

    ours, torchs = (torch.compile(f, fullgraph=True) if compiled else f for f in (ours, torchs))
    times = [
        min(timeit.repeat(run, number=5, repeat=rounds)) / 5 for run in (lambda: ours(q[:, :2]), lambda: torchs(q))
    ]
    return 1e3 * (times[0] - times[1])


def device_milliseconds(tokens: int, width: int) -> float:
    """Modelled: a rank's share of one block's attention and linear layers, and of its four all-to-alls."""
    return 1e3 * ((4 * tokens**2 * width + 24 * tokens * width**2) / H100 + 8 * tokens * width / NVLINK) / RANKS


def wan_table(rounds: int) -> None:
    print("| a Wan block, host ms | unwrapped | by its plan | followed | our attention | following | checks |")
    print("|---|---|---|---|---|---|---|")
    for label in ("eager", "compiled"):
        t = block_milliseconds(WAN, ["unwrapped", "plan", "followed"], label == "compiled", rounds)
        (unwrapped, _), (planned, _), (followed, checks) = t.values()
        attention = attention_milliseconds(label == "compiled", rounds)
        row = unwrapped, planned, followed, attention, followed - unwrapped - attention, checks
        print(f"| {label} | " + " | ".join(f"{x:.2f}" for x in row) + " |", flush=True)


def plans_table(rounds: int) -> None:
    print("| a block, eager, ms | host, by its plan | host, followed | device (modelled) | plan is faster by |")
    print("|---|---|---|---|---|")
    for name in PLANS:
        planned, followed = map(sum, block_milliseconds(name, ["plan", "followed"], False, rounds).values())
        device = device_milliseconds(*SIZES[name])
        gain = max(followed, device) / max(planned, device)
        print(f"| {name} | {planned:.1f} | {followed:.1f} | {device:.1f} | {gain:.1f}x |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plans", action="store_true", help="compare every built-in plan with following")
    parser.add_argument("--rounds", type=int, default=60)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    torch._dynamo.config.recompile_limit = 32
    # Act as GPU ranks do, which do not compare their collectives' labels inside a block.
    with mock.patch(
        "seqpar.models.sharded.collectives.contract", types.SimpleNamespace(device_and_arch=lambda _: ("cuda", 90))
    ):
        flags = parser.parse_args()
        (plans_table if flags.plans else wan_table)(flags.rounds)
