"""The planner's view of any pipeline: the sizes of its weights, and a trace of each request on one device."""

from dataclasses import dataclass
from typing import NamedTuple

from ..wan.vae.chunk_cost import Work
from ..weights.quantization import Quantization
from .deployment import Deployment, RequestTrace, StageTrace, StepWork, VaeCost, VaeStage, Workload

# For a request that could not be traced, only the weights are counted.
UNKNOWN = RequestTrace(
    0, StageTrace(), StageTrace(), StageTrace(), passes=1, attention_flop=0, attention_shape=(64, 8, 8)
)


class BlockSize(NamedTuple):
    """One block of a denoiser."""

    weight_bytes: int  # in 16 bits
    linears: tuple[tuple[int, int], ...]  # the outputs and inputs of each layer that can be quantised

    def quantized_bytes(self, quantization: Quantization | None) -> int:
        if quantization is None:
            return self.weight_bytes
        savings = (
            2 * outputs * inputs - quantization.weight_bytes(outputs, inputs) for outputs, inputs in self.linears
        )
        return self.weight_bytes - sum(savings)


@dataclass(frozen=True)
class TracedModel:
    """A `ModelCost`. It assumes that a denoiser's activations are spread evenly over the ranks, with their tokens."""

    experts: int
    layers: int
    blocks: tuple[BlockSize, ...]  # of all the denoisers
    widest_linear: tuple[int, int]  # the largest input size of a block's linear layer, and the largest weight's size
    fixed_bytes: int
    text_encoder_bytes: int
    text_encoder_block_bytes: int  # the largest
    is_text_encoder_mapped: bool  # its files are in the dtype that it runs in, so the ranks share their pages
    vae_bytes: int
    banded_vae: VaeCost | None = None  # if the VAE is one that runs over ranks and in bands
    text_encoder_scratch_bytes: int = 0  # to expand one of its layers, if they stay quantised
    frees_components_after_use: bool = False
    streams_frames: bool = False

    def text_encoder_host_bytes(self, ranks_per_node: int) -> int:
        return self.text_encoder_bytes * (1 if self.is_text_encoder_mapped else ranks_per_node)

    def block_bytes(self, quantization: Quantization | None, largest: bool = False) -> int:
        sizes = [block.quantized_bytes(quantization) for block in self.blocks] or [0]
        return max(sizes) if largest else sum(sizes) // (self.experts * self.layers)

    def text_peak_bytes(self, workload: Workload, offloaded: bool) -> int:
        weights = self.text_encoder_block_bytes if offloaded else self.text_encoder_bytes
        return _trace(workload).text_bytes + self.text_encoder_scratch_bytes + weights

    def vae_cost(self, workload: Workload) -> VaeCost:
        return _TracedVae(self.vae_bytes, _trace(workload), self.banded_vae)

    def encoded_frames(self, workload: Workload) -> int:
        return workload.frames

    def attention_shape(self, workload: Workload) -> tuple[int, int, int]:
        return _trace(workload).attention_shape

    def pipeline_bytes(self, workload: Workload) -> int:
        return _trace(workload).denoise.held_bytes

    def activation_bytes(self, deployment: Deployment, workload: Workload) -> int:
        attention = deployment.attention(workload)
        ranks = deployment.ulysses * deployment.ring
        own = attention.lengths[0]
        inputs, weight = self.widest_linear
        size = _trace(workload).denoise.peak_bytes // ranks + (attention.buffer_bytes() if ranks > 1 else 0)
        size += deployment.linear_scratch_bytes(own, inputs, weight)
        if deployment.lora_bytes:
            size += 2 * own * inputs
        if deployment.step_cache:  # three tensors for each pass of a step, and two to compare them
            passes = -(-_trace(workload).passes // workload.steps)
            size += (3 * self.experts * passes + 2) * 2 * own * attention.heads * attention.head_dim
        return size

    def step_work(self, deployment: Deployment, workload: Workload) -> StepWork:
        trace = _trace(workload)
        tokens, heads, head_dim = trace.attention_shape
        ranks = deployment.ulysses * deployment.ring
        attentions = trace.attention_flop / trace.passes / (4 * tokens**2 * heads * head_dim)
        passes = trace.passes / workload.steps / deployment.cfg
        flop, moved_bytes = (total / trace.passes / ranks for total in (trace.denoise.flop, trace.denoise.moved_bytes))
        return StepWork(passes, flop, moved_bytes, attentions, output_bytes=0)


@dataclass(frozen=True)
class _TracedVae:
    """A `VaeCost`. Every rank runs the whole VAE, unless it is `banded`."""

    size: int
    trace: RequestTrace
    banded: VaeCost | None

    def weight_bytes(self, decoder_itemsize: int) -> int:
        return self.size

    def band_choices(self, stage: VaeStage, height: int, ranks: int) -> list[int]:
        return [1] if self.banded is None else self.banded.band_choices(stage, height, ranks)

    def peak_bytes(self, stage: VaeStage, video: tuple[int, int, int], ranks: int, bands: int, itemsize: int) -> int:
        held, peak, *_ = getattr(self.trace, stage)
        if self.banded is not None:  # the pipeline gets the whole video in float32, and converts it in a copy or two
            pixels = 3 * 4 * video[0] * video[1] * video[2] if stage == "decode" else 0
            peak = max(self.banded.peak_bytes(stage, video, ranks, bands, itemsize) + pixels, 3 * pixels)
        # The planner adds `pipeline_bytes` to the encoding stage by itself.
        return int(peak + (held if stage == "decode" else max(0, held - self.trace.denoise.held_bytes)))

    def work(self, stage: VaeStage, video: tuple[int, int, int], ranks: int, bands: int, itemsize: int) -> Work:
        if self.banded is not None:
            return self.banded.work(stage, video, ranks, bands, itemsize)
        traced: StageTrace = getattr(self.trace, stage)
        return Work(traced.flop, traced.moved_bytes)


def _trace(workload: Workload) -> RequestTrace:
    return workload.trace or UNKNOWN
