"""The sizes of a pipeline's parts, as the planner needs them. The formulas are those of Wan's architecture."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

ParameterSize = tuple[int, int]  # a parameter's rows, and the bytes of one row
TEXT_TOKENS = 512  # Wan's pipelines pad every prompt to this length


VaeStage = Literal["encode", "decode"]


class VaeCost(Protocol):
    """A VAE's memory and arithmetic. `video` is (frames, height, width), and each rank runs `bands` bands."""

    def weight_bytes(self, decoder_itemsize: int) -> int: ...

    def band_choices(self, stage: VaeStage, height: int, ranks: int) -> list[int]:
        """The band counts worth trying, ascending from 1."""

    def peak_bytes(self, stage: VaeStage, video: tuple[int, int, int], ranks: int, bands: int, itemsize: int) -> int:
        """The most memory that any rank needs beside the weights."""

    def flop(self, stage: VaeStage, video: tuple[int, int, int], ranks: int, bands: int) -> float:
        """The arithmetic of the rank that has the most."""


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

    @property
    def weight_bytes(self) -> int:
        layer = 4 * self.num_heads * self.d_kv + 3 * self.d_ff
        return 2 * self.d_model * (self.vocab_size + self.num_layers * layer)

    def peak_bytes(self, offloaded: bool) -> int:
        """The weights and activations on the GPU while a prompt is encoded. Offloaded, one layer is there at a time."""
        hidden = 2 * TEXT_TOKENS * self.d_model
        attention = TEXT_TOKENS**2 * (14 * self.num_heads + 26)  # scores, and the int64 relative positions
        activations = 6 * hidden + max(attention, 8 * TEXT_TOKENS * self.d_ff)
        if not offloaded:
            return self.weight_bytes + activations
        return max(2 * self.d_model * self.vocab_size + hidden, 2 * self.d_model * self.d_ff + activations)


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a Wan pipeline's parts. The defaults are T2V-A14B's."""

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

    def block_shapes(self, fp8: bool = False) -> list[ParameterSize]:
        """The parameters of one block. The modulation table and the affine norm stay float32.

        In fp8, a matrix takes a byte for each number and a float32 scale for each row.
        """
        dim, projections = self.dim, 10 if self.image_dim else 8
        sizes = [*projections * [(dim, dim)], (self.ffn_dim, dim), (dim, self.ffn_dim)]
        matrices = [(outputs, inputs + 4 if fp8 else 2 * inputs) for outputs, inputs in sizes]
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


def _linear(outputs: int, inputs: int, itemsize: int = 2) -> list[ParameterSize]:
    return [(outputs, inputs * itemsize), (outputs, itemsize)]


def slice_bytes(shapes: list[ParameterSize], ranks: int) -> int:
    """One rank's share of these parameters, which lie end to end. Each, and each share, is padded to 256 bytes."""
    total = sum(-(-rows * row_bytes // 256) for rows, row_bytes in shapes)
    return -(-total // ranks) * 256
