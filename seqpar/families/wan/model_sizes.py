"""The planner's formulas for Wan's architecture. Traces on fake tensors test them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...planning.deployment import Deployment, StepWork, VaeCost, Workload
from ...weights.quantization import Quantization
from ...weights.streaming import ALIGNMENT

ParameterSize = tuple[int, int]  # a parameter's rows, and the bytes of one row
TEXT_TOKENS = 512  # Wan's pipelines pad every prompt to this length


@dataclass(frozen=True)
class TextEncoderSizes:
    """A UMT5 encoder in bfloat16. The fields are named as in its config, and the defaults are UMT5-XXL's."""

    vocab_size: int = 256384
    d_model: int = 4096
    d_kv: int = 64
    d_ff: int = 10240
    num_heads: int = 64
    num_layers: int = 24

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "TextEncoderSizes":
        return TextEncoderSizes(**{name: config[name] for name in vars(TextEncoderSizes()) if config.get(name)})

    def weight_bytes(self, packed: Quantization | None) -> int:
        rows = self.num_layers * (4 * self.num_heads * self.d_kv + 3 * self.d_ff)
        blocks = 2 * rows * self.d_model if packed is None else packed.weight_bytes(rows, self.d_model)
        return 2 * self.d_model * self.vocab_size + blocks

    def peak_bytes(self, offloaded: bool, packed: Quantization | None = None) -> int:
        """The weights and activations on the GPU while a prompt is encoded. Offloaded, one layer is there at a time."""
        hidden = 2 * TEXT_TOKENS * self.d_model
        attention = TEXT_TOKENS**2 * (14 * self.num_heads + 26)  # scores, and the int64 relative positions
        activations = 6 * hidden + max(attention, 8 * TEXT_TOKENS * self.d_ff)
        if packed is not None:
            activations += packed.scratch_bytes(TEXT_TOKENS, self.d_ff, self.d_model * self.d_ff, arch=0)
        if not offloaded:
            return self.weight_bytes(packed) + activations
        return max(2 * self.d_model * self.vocab_size + hidden, 2 * self.d_model * self.d_ff + activations)


@dataclass(frozen=True)
class ModelSizes:
    """The `ModelCost` of a Wan pipeline. The defaults are T2V-A14B's."""

    vae: VaeCost
    layers: int = 40
    heads: int = 40
    head_dim: int = 128
    ffn_dim: int = 13824
    in_channels: int = 16
    out_channels: int = 16
    text_dim: int = 4096
    experts: int = 2
    pixels_per_token: int = 16
    frames_per_token: int = 4
    per_token_timesteps: bool = False
    image_dim: int = 0  # Wan2.1's I2V also attends to an embedding of the image, which has this width
    image_encoder_bytes: int = 0
    text_encoder: TextEncoderSizes = field(default_factory=TextEncoderSizes)
    packed_text_encoder: Quantization | None = None  # if its blocks stay as a quantised file has them
    frees_components_after_use: bool = True
    streams_frames: bool = True

    @staticmethod
    def from_config(config: dict[str, Any], **rest: Any) -> "ModelSizes":
        renamed = {"num_layers": "layers", "num_attention_heads": "heads", "attention_head_dim": "head_dim"}
        names = renamed | {name: name for name in ("ffn_dim", "in_channels", "out_channels", "text_dim", "image_dim")}
        return ModelSizes(**{ours: config[theirs] for theirs, ours in names.items() if config.get(theirs)}, **rest)

    @property
    def dim(self) -> int:
        return self.heads * self.head_dim

    def tokens(self, frames: int, height: int, width: int) -> int:
        latent_frames = (frames - 1) // self.frames_per_token + 1
        return latent_frames * (height // self.pixels_per_token) * (width // self.pixels_per_token)

    def block_shapes(self, quantization: Quantization | None = None) -> list[ParameterSize]:
        """The parameters of one block. The modulation table and the affine norm stay float32."""
        dim = self.dim
        projections = 10 if self.image_dim else 8
        sizes = [*projections * [(dim, dim)], (self.ffn_dim, dim), (dim, self.ffn_dim)]
        matrices = [(outputs, 2 * inputs) for outputs, inputs in sizes]
        if quantization is not None:
            matrices = [(1, quantization.weight_bytes(outputs, inputs)) for outputs, inputs in sizes]
        biases = [(outputs, 2) for outputs, _ in sizes]
        return [*matrices, *biases, *projections // 2 * [(dim, 2)], *2 * [(dim, 4)], (1, 6 * dim * 4)]

    @property
    def outer_shapes(self) -> list[ParameterSize]:
        """The parameters outside the blocks. The time embedder and the modulation table stay float32."""
        dim = self.dim
        layers = [
            (dim, 4 * self.in_channels),
            (6 * dim, dim),
            (dim, self.text_dim),
            (dim, dim),
            (4 * self.out_channels, dim),
            (self.image_dim, self.image_dim),
            (dim if self.image_dim else 0, self.image_dim),
        ]
        halves = [shape for layer in layers for shape in _linear(*layer)]
        return [*halves, *_linear(dim, 256, 4), *_linear(dim, dim, 4), (1, 2 * dim * 4)]

    @property
    def fixed_bytes(self) -> int:
        return self.experts * _padded_bytes(self.outer_shapes) + self.image_encoder_bytes

    @property
    def text_encoder_bytes(self) -> int:
        return self.text_encoder.weight_bytes(self.packed_text_encoder)

    def text_encoder_host_bytes(self, ranks_per_node: int) -> int:
        return self.text_encoder_bytes  # only rank 0 has it

    def block_bytes(self, quantization: Quantization | None, largest: bool = False) -> int:
        return _padded_bytes(self.block_shapes(quantization))

    def text_peak_bytes(self, workload: Workload, offloaded: bool) -> int:
        return self.text_encoder.peak_bytes(offloaded, self.packed_text_encoder)

    def vae_cost(self, workload: Workload) -> VaeCost:
        return self.vae

    def encoded_frames(self, workload: Workload) -> int:
        return 1 if self.per_token_timesteps else workload.frames  # TI2V encodes the image alone

    def attention_shape(self, workload: Workload) -> tuple[int, int, int]:
        return self.tokens(workload.frames, workload.height, workload.width), self.heads, self.head_dim

    def pipeline_bytes(self, workload: Workload) -> int:
        latents = 16 * self.attention_shape(workload)[0]  # float32, 4 positions a token
        return 4 * TEXT_TOKENS * self.text_dim + latents * (self.in_channels + 4 * self.out_channels)

    def activation_bytes(self, deployment: Deployment, workload: Workload) -> int:
        """One call of a transformer. Its peak is in the patch embedding, which sees all tokens, or in a block."""
        attention = deployment.attention(workload)
        tokens = attention.tokens
        own = attention.lengths[0]
        shard = 2 * own * self.dim
        inputs = 8 * tokens * (self.in_channels + self.out_channels) + 2 * TEXT_TOKENS * (self.text_dim + self.dim)
        embedding = 2 * tokens * self.dim + shard + 8 * tokens * self.head_dim

        feed_forward = self._feed_forward_bytes(deployment, own)
        sparse = deployment.sparse_attention(workload) or attention
        self_attention = 6 * shard + max(attention.buffer_bytes(), sparse.buffer_bytes())
        if not (deployment.fused or deployment.compiled) or self.image_dim:
            self_attention = max(self_attention, 11 * shard)  # diffusers' own code computes in float32 copies
        modulation = 19 * shard if self.per_token_timesteps else 0  # six vectors a token, in bfloat16 and in float32
        # The cache keeps two residuals for each expert and guidance pass, and makes two more to compare them.
        passes = 2 // deployment.cfg if workload.guided else 1
        cache = (2 * self.experts * passes + 2) * shard if deployment.step_cache else 0
        return inputs + cache + max(embedding, max(feed_forward, self_attention) + modulation)

    def _feed_forward_bytes(self, deployment: Deployment, tokens: int) -> int:
        """The peak of a block's feed-forward, with the block's input. tests/cuda_build checks Inductor's code."""
        shard = 2 * tokens * self.dim
        hidden = 2 * tokens * self.ffn_dim
        scratch = deployment.linear_scratch_bytes(tokens, self.ffn_dim, self.dim * self.ffn_dim)
        is_quantized = deployment.quantization is not None
        if deployment.compiled:  # it copies a layer's result to add a LoRA, and again for an 8-bit layer's input
            copies = 1 if not deployment.lora_bytes else 3 if is_quantized else 2
            return 3 * shard + copies * hidden + scratch
        if not deployment.fused:
            return 6 * shard + hidden + max(hidden, scratch)
        if deployment.lora_bytes or (is_quantized and not deployment.has_8_bit_matmuls):
            return 3 * shard + hidden + max(hidden, shard + scratch)
        return 4 * shard + hidden + scratch  # GELU is part of a matmul, or of the rounding before one

    def step_work(self, deployment: Deployment, workload: Workload) -> StepWork:
        own = deployment.attention(workload).lengths[0]
        dim = self.dim
        matmuls = 2 * own * (6 * dim**2 + 2 * dim * self.ffn_dim) + 4 * TEXT_TOKENS * dim * (dim + own)
        passes = 2 // deployment.cfg if workload.guided else 1
        moved = self.layers * self.block_moved_bytes(deployment, own)
        return StepWork(passes, self.layers * matmuls, moved, self.layers, 2 * own * 4 * self.out_channels)

    def block_moved_bytes(self, deployment: Deployment, tokens: int) -> float:
        """What a block reads and writes outside attention and its main matmuls. `scripts/bench_block.py` traces it."""
        shard, hidden = 2 * tokens * self.dim, 2 * tokens * self.ffn_dim
        is_fused = deployment.fused or deployment.compiled
        moved: float = 22 * shard if is_fused else 177 * shard + 2 * hidden
        if self.per_token_timesteps:  # six vectors a token, in bfloat16 and then in float32
            moved += (38 if is_fused else 64) * shard
        if deployment.lora_bytes:  # each reads its layer's input and adds to its output, and GELU is then on its own
            moved += 21 * shard + (5 if is_fused else 3) * hidden
        if deployment.quantization is None:
            return moved
        if not deployment.has_8_bit_matmuls:  # each weight is expanded, through float32
            return moved + 19 * self.dim * (8 * self.dim + 2 * self.ffn_dim)
        if not (is_fused and deployment.quantization.code_dtype.is_floating_point):  # each layer rounds its input
            return moved + 1.5 * (7 * shard + hidden)
        return moved + 1.5 * ((5 if deployment.lora_bytes else 1) * shard + hidden)  # the norms may write codes


def _linear(outputs: int, inputs: int, itemsize: int = 2) -> list[ParameterSize]:
    return [(outputs, inputs * itemsize), (outputs, itemsize)]


def _padded_bytes(shapes: list[ParameterSize]) -> int:
    """The bytes of parameters that lie end to end, each of them aligned."""
    return sum(-(-rows * row_bytes // ALIGNMENT) for rows, row_bytes in shapes) * ALIGNMENT
