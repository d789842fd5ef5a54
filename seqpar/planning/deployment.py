"""What the planner is asked about: a model on some GPUs, and the size of a request."""

import dataclasses
import functools
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

from ..wan.sparse import Sparse
from ..wan.vae.chunk_cost import Work
from ..weights.quantization import Quantization
from ..weights.streaming import ALIGNMENT
from .attention_cost import AttentionCost
from .gpus import Gpu

# What is taken of a card that has not been measured. NCCL's figures are those of NVIDIA/nccl#1685, for 8 H100s.
_CUDA_BYTES = 1e9  # the context, the libraries' code, and NCCL's collectives
_CHANNEL_BYTES = 12 * 2**20  # for each channel to each other rank of an all-to-all
_NVLINK_CHANNELS, _PCIE_CHANNELS = 32, 4


@dataclass(frozen=True)
class Cluster:
    """`gpus` cards of one kind, with `per_node` of them in each machine."""

    gpu: Gpu
    gpus: int
    per_node: int
    network: float = 25e9  # bytes/s that one GPU can send to another node
    host_memory: float = float("inf")  # bytes on each node
    free_memory: float | None = None  # bytes on each GPU, if they have been measured

    def of_one_replica(self, gpus: int) -> "Cluster":
        """The part that a replica of so many cards has. The replicas on one machine share its memory."""
        share = min(gpus / self.per_node, 1)
        return replace(self, gpus=gpus, per_node=min(gpus, self.per_node), host_memory=self.host_memory * share)

    def link(self, span: int) -> float:
        """The bytes/s that a GPU can send within a group that lies in `span` consecutive ranks."""
        within_a_node = self.gpus <= self.per_node or self.per_node % span == 0
        return self.gpu.link if within_a_node else min(self.network, self.gpu.link)


class StageTrace(NamedTuple):
    """The peak memory and the arithmetic of one stage on one device, from the dry run."""

    held_bytes: int = 0  # the most that the pipeline held when it made a call
    peak_bytes: int = 0  # the most that a call added to that
    flop: float = 0  # of all the calls, without attention
    moved_bytes: float = 0  # by all their other operators


class RequestTrace(NamedTuple):
    """A request's memory and arithmetic, from running its pipeline on tensors without data. Weights are not counted."""

    text_bytes: int
    encode: StageTrace
    denoise: StageTrace
    decode: StageTrace
    passes: int  # the calls of a denoiser
    attention_flop: float  # of all of them
    attention_shape: tuple[int, int, int]  # the tokens, heads and head size of the largest attention


class Workload(NamedTuple):
    """The size of one request. With no steps, it only decodes latents that were saved earlier."""

    frames: int
    height: int
    width: int
    steps: int
    guided: bool = True  # two passes a step
    from_image: bool = False
    lora_bytes: int | None = None  # of its own LoRAs on a denoiser, if it has any
    trace: RequestTrace | None = None  # for a model that has no formulas


VaeStage = Literal["encode", "decode"]


class VaeCost(Protocol):
    """A VAE's memory and arithmetic. `video` is (frames, height, width), and each rank runs `bands` bands."""

    def weight_bytes(self, decoder_itemsize: int) -> int: ...

    def band_choices(self, stage: VaeStage, height: int, ranks: int) -> list[int]:
        """The band counts worth trying, ascending from 1."""

    def peak_bytes(self, stage: VaeStage, video: tuple[int, int, int], ranks: int, bands: int, itemsize: int) -> int:
        """The most memory that any rank needs beside the weights."""

    def work(self, stage: VaeStage, video: tuple[int, int, int], ranks: int, bands: int, itemsize: int) -> Work:
        """That of the rank that has the most."""


class StepWork(NamedTuple):
    """One denoising step on the rank that has the most tokens."""

    passes: float  # calls of a denoiser in a step. The other fields are for one call
    matmul_flop: float
    moved_bytes: float  # by norms, activations, rounding and LoRAs: all but attention and those matmuls
    attentions: float
    output_bytes: int


class ModelCost(Protocol):
    """What the planner needs to know of a pipeline. A family may have formulas for it. Otherwise it is traced."""

    @property
    def experts(self) -> int: ...

    @property
    def layers(self) -> int:
        """The blocks of one expert."""

    @property
    def frees_components_after_use(self) -> bool:
        """Whether `seqpar generate` frees the text encoder and the denoisers after their last use."""

    @property
    def streams_frames(self) -> bool:
        """Whether the file is encoded while the video is decoded."""

    @property
    def fixed_bytes(self) -> int:
        """The weights that are on the GPU under every placement."""

    @property
    def text_encoder_bytes(self) -> int:
        """The weights that offloading the text encoders takes off the GPU."""

    def text_encoder_host_bytes(self, ranks_per_node: int) -> int: ...

    def block_bytes(self, quantization: Quantization | None, largest: bool = False) -> int:
        """The weights of an average block, or of the largest."""

    def text_peak_bytes(self, workload: Workload, offloaded: bool) -> int:
        """The text encoders' weights and activations on the GPU while a prompt is encoded."""

    def vae_cost(self, workload: Workload) -> VaeCost: ...

    def encoded_frames(self, workload: Workload) -> int: ...

    def attention_shape(self, workload: Workload) -> tuple[int, int, int]:
        """The tokens, the heads and the head size."""

    def pipeline_bytes(self, workload: Workload) -> int:
        """What the pipeline holds between calls of a denoiser: the prompts, the latents and the solver's history."""

    def activation_bytes(self, deployment: "Deployment", workload: Workload) -> int:
        """The peak of one call of a denoiser, on the rank that has the most tokens."""

    def step_work(self, deployment: "Deployment", workload: Workload) -> StepWork: ...


@dataclass(frozen=True)
class Deployment:
    """A model on a mesh of GPUs, with the settings that change its memory or its time."""

    model: ModelCost
    cluster: Cluster
    ulysses: int = 1
    ring: int = 1
    cfg: int = 1
    quantization: Quantization | None = None  # of the blocks' linear layers; with None they are bfloat16
    fused: bool = True  # whether the blocks run seqpar's fused norms or diffusers' own code
    compiled: bool = False  # whether they are compiled, in which case `fused` has no effect
    step_cache: bool = False
    lora_bytes: int = 0  # of the unmerged LoRAs on each expert
    decoder_itemsize: int = 4
    backend: str = "auto"
    wire: str | None = None
    sparse: Sparse | None = None
    pins_memory: bool = False  # whether the denoisers' weights on the host are pinned

    @property
    def free_bytes(self) -> float:
        """What each GPU has free once CUDA and NCCL have taken theirs: as measured, or else as modelled."""
        cluster = self.cluster
        if cluster.free_memory is not None:
            return cluster.free_memory
        channels = _NVLINK_CHANNELS if cluster.gpu.nvlink else _PCIE_CHANNELS
        peers = min(self.ulysses, cluster.per_node) - 1
        return cluster.gpu.memory - _CUDA_BYTES - peers * channels * _CHANNEL_BYTES

    @property
    def has_8_bit_matmuls(self) -> bool:
        return self.quantization is not None and self.quantization.has_matmul(self.cluster.gpu.arch)

    @property
    def matmul_rate(self) -> float:
        """The FLOP/s of the blocks' linear layers."""
        gpu, quantization = self.cluster.gpu, self.quantization
        if quantization is None or not self.has_8_bit_matmuls:
            return gpu.matmul
        return gpu.matmul * gpu.matmul_speedup(quantization.code_dtype)

    def linear_scratch_bytes(self, tokens: int, inputs: int, weights: int) -> int:
        """What a block's linear layer needs beside its input and its output."""
        if self.quantization is None:
            return 0
        return self.quantization.scratch_bytes(tokens, inputs, weights, self.cluster.gpu.arch)

    @functools.cached_property
    def block_bytes(self) -> int:
        return self.model.block_bytes(self.quantization) + self.lora_bytes // self.model.layers

    @property
    def slice_bytes(self) -> int:
        """One rank's share of a block that is sharded or on the host."""
        return -(-self.block_bytes // (ALIGNMENT * self.cluster.gpus)) * ALIGNMENT

    def attention(self, workload: Workload) -> AttentionCost:
        gpu = self.cluster.gpu
        sizes = self.model.attention_shape(workload)
        overlap = not (gpu.nvlink and self.cluster.link(self.ulysses) == gpu.link)
        return AttentionCost(self.ulysses, self.ring, *sizes, overlap, backend=self.backend, wire=self.wire)

    def sparse_attention(self, workload: Workload) -> AttentionCost | None:
        """The calls that skip tiles, if any do."""
        if self.sparse is None:
            return None
        backend = self.cluster.gpu.backend_for_tiles(self.backend)
        return dataclasses.replace(self.attention(workload), backend=backend, keep=self.sparse.keep)
