"""The memory, traffic and time of one denoising step, on one rank of a mesh."""

from dataclasses import dataclass

from .attention_cost import AttentionCost
from .catalogue import HOST_LINK, Gpu, Model, Shape, slice_bytes

TEXT_TOKENS = 512
WEIGHT_FLAGS = {"resident": "", "sharded": "--use-fsdp-inference", "streamed": "--dit-layerwise-offload"}
_USABLE = 0.9  # of a GPU's memory; the rest goes to CUDA, NCCL and fragmentation
_FP8_SPEEDUP = 1.5  # of the linear layers, net of quantising their inputs: what published runs of Wan imply
# FLOP for each pixel of the video, counted on diffusers' VAEs. By the pixels along a token's side.
_VAE_FLOP = {16: {"encode": 5.1e6, "decode": 8.5e6}, 32: {"encode": 3.5e6, "decode": 18.4e6}}
VAE_SHARE = 0.06  # of the bf16 matmul rate, in float32: SGLang reports 3.67 s for 81 frames of 720p on 4 H100s


@dataclass(frozen=True)
class Cluster:
    gpu: Gpu
    gpus: int
    per_node: int
    network: float  # bytes/s that one GPU can send to another node

    def link(self, span: int) -> float:
        """For a group that lies within `span` consecutive ranks."""
        return (
            self.gpu.link
            if self.gpus <= self.per_node or self.per_node % span == 0
            else min(self.network, self.gpu.link)
        )


@dataclass(frozen=True)
class Run:
    guided: bool = True  # two passes a step
    fp8: bool = False  # the weights of the blocks' linear layers; otherwise bf16
    fp8_products: bool = False  # their inputs too


_GUIDED_BF16 = Run()


@dataclass(frozen=True)
class Estimate:
    ulysses: int
    ring: int
    cfg: int
    weights: str
    memory: int
    fits: bool
    all_to_all_bytes: int  # each of these is sent by one GPU in one step
    ring_bytes: int
    weight_bytes: int
    seconds: float


def estimate(
    model: Model,
    tokens: int,
    cluster: Cluster,
    ulysses: int,
    ring: int,
    cfg: int,
    weights: str,
    run: Run = _GUIDED_BF16,
) -> Estimate:
    gpu, ranks, passes = cluster.gpu, cluster.gpus, (2 if run.guided else 1) // cfg
    links = cluster.link(ulysses), cluster.link(ulysses * ring)
    overlap = not (gpu.nvlink and links[0] == gpu.link)
    attention = AttentionCost(ulysses, ring, tokens, model.heads, model.head_dim, overlap)
    own, dim = attention.lengths[0], model.dim

    split = 1 if weights == "resident" else ranks
    block_shapes = _in_fp8(model.block_shapes) if run.fp8 else model.block_shapes
    block, outer = split * slice_bytes(block_shapes, split), slice_bytes(model.outer_shapes, 1)
    gathered = block * (split - 1) // split
    matmuls = 2 * own * (6 * dim**2 + 2 * dim * model.ffn_dim) + 4 * TEXT_TOKENS * dim * (dim + own)
    compute = matmuls / (gpu.matmul * (_FP8_SPEEDUP if run.fp8_products else 1))
    compute += attention.seconds(gpu.attention, *links, one_link=links[0] == links[1])
    compute += attention.copied_bytes() / gpu.bandwidth
    fetch = gathered / cluster.link(ranks) + (block / ranks / HOST_LINK if weights == "streamed" else 0)

    memory = _peak(model, attention, ranks, weights, block, outer, run.fp8_products)
    scattered, passed_on = (model.layers * n for n in attention.sent_bytes())
    # Once a pass, each rank sends the others 24 bytes to agree on the call and, at the end, its tokens of the output.
    output, peers = 2 * own * 4 * model.out_channels, ulysses * ring - 1
    scattered += peers * (24 + output)
    sent = passes * scattered, passes * passed_on, passes * model.layers * gathered
    seconds = passes * model.layers * max(compute, fetch)
    return Estimate(ulysses, ring, cfg, weights, memory, memory <= _USABLE * gpu.memory, *sent, seconds)


def _in_fp8(shapes: list[Shape]) -> list[Shape]:
    """A matrix takes a byte for each number, and a float32 scale for each row."""
    return [(rows, size // 2 + 4 if rows > 1 and size > 4 else size) for rows, size in shapes]


def vae_seconds(model: Model, pixels: int, cluster: Cluster) -> float:
    """The decoding of a video, and the encoding of as many frames that I2V starts with, over all the GPUs."""
    flop = _VAE_FLOP[32 if model.pixels_a_token > 16 else 16]
    each = flop["decode"] + flop["encode"] * (model.in_channels > model.out_channels)
    return pixels * each / (VAE_SHARE * cluster.gpu.matmul * cluster.gpus)


def _peak(model: Model, attention: AttentionCost, ranks: int, weights: str, block: int, outer: int, fp8: bool) -> int:
    """The larger of two moments: the patch embedding, which sees all tokens, and the fullest point of a block."""
    tokens, shard = attention.tokens, 2 * attention.lengths[0] * model.dim
    blocks, slots = model.experts * model.layers * block, 3 * block  # see generate/streaming.py
    stored = (
        model.experts * outer + {"resident": blocks, "sharded": blocks // ranks + slots, "streamed": slots}[weights]
    )
    inputs = 8 * tokens * (model.in_channels + model.out_channels) + 2 * TEXT_TOKENS * (model.text_dim + model.dim)
    embedding = 2 * tokens * model.dim + shard + 8 * tokens * model.head_dim
    wide = 7.5 if fp8 else 1  # uncompiled, torchao rounds a layer's input through three float32 copies
    feed_forward = 4 * shard + int(wide * shard) * model.ffn_dim // model.dim
    modulation = model.per_token_timesteps * 19 * shard  # six vectors a token, in bf16 and in float32, and temb
    in_block = max(feed_forward, 6 * shard + attention.buffer_bytes()) + modulation
    return stored + inputs + max(embedding, in_block)


def best_first(
    model: Model, tokens: int, cluster: Cluster, weights: str | None = None, run: Run = _GUIDED_BF16
) -> list[Estimate]:
    """Every mesh, each with the lightest-handed placement of weights that fits, unless one is given."""
    rows = []
    for cfg in (1, 2) if run.guided and cluster.gpus % 2 == 0 else (1,):
        size = cluster.gpus // cfg
        for ulysses in (n for n in range(1, size + 1) if size % n == 0):
            options = [
                estimate(model, tokens, cluster, ulysses, size // ulysses, cfg, placement, run)
                for placement in ([weights] if weights else WEIGHT_FLAGS)
            ]
            rows.append(next((option for option in options if option.fits), options[-1]))
    # Among meshes within 1% of the fastest, the one that sends least depends least on the links being as assumed.
    tie = 1.01 * min(row.seconds for row in rows)
    return sorted(rows, key=lambda row: (not row.fits, max(row.seconds, tie), row.all_to_all_bytes + row.ring_bytes))
