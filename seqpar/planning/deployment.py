"""What the planner is asked about: a model on some GPUs, and the size of a request."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from .attention_cost import AttentionCost
from .gpus import Gpu
from .model_sizes import ModelSizes, slice_bytes

RESERVED_BYTES = 2e9  # of each GPU, for CUDA's and NCCL's own memory and for fragmentation


@dataclass(frozen=True)
class Cluster:
    """`gpus` cards of one kind, with `per_node` of them in each machine."""

    gpu: Gpu
    gpus: int
    per_node: int
    network: float = 25e9  # bytes/s that one GPU can send to another node
    host_memory: float = float("inf")  # bytes on each node

    def link(self, span: int) -> float:
        """The bytes/s that a GPU can send within a group that lies in `span` consecutive ranks."""
        within_a_node = self.gpus <= self.per_node or self.per_node % span == 0
        return self.gpu.link if within_a_node else min(self.network, self.gpu.link)


class Workload(NamedTuple):
    """The size of one request. With no steps, it only decodes latents that were saved earlier."""

    frames: int
    height: int
    width: int
    steps: int
    guided: bool = True  # two passes a step
    from_image: bool = False


@dataclass(frozen=True)
class Deployment:
    """A model on a mesh of GPUs, with the settings that change its memory or its time."""

    model: ModelSizes
    cluster: Cluster
    ulysses: int = 1
    ring: int = 1
    cfg: int = 1
    fp8: bool = False  # the weights of the blocks' linear layers; otherwise they are bfloat16
    fused: bool = True  # whether the blocks run seqpar's fused norms or diffusers' own code
    step_cache: bool = False
    lora_bytes: int = 0  # of the unmerged LoRAs on each expert
    decoder_itemsize: int = 4
    backend: str = "auto"
    wire: str | None = None

    @property
    def fp8_matmuls(self) -> bool:
        return self.fp8 and self.cluster.gpu.fp8

    @functools.cached_property
    def block_bytes(self) -> int:
        return slice_bytes(self.model.block_shapes(self.fp8), 1) + self.lora_bytes // self.model.layers

    @property
    def slice_bytes(self) -> int:
        """One rank's share of a block that is sharded or on the host."""
        return slice_bytes([(1, self.block_bytes)], self.cluster.gpus)

    def attention(self, workload: Workload) -> AttentionCost:
        gpu, model = self.cluster.gpu, self.model
        overlap = not (gpu.nvlink and self.cluster.link(self.ulysses) == gpu.link)
        tokens = model.tokens(workload.frames, workload.height, workload.width)
        sizes = tokens, model.heads, model.head_dim
        return AttentionCost(self.ulysses, self.ring, *sizes, overlap, backend=self.backend, wire=self.wire)
