"""The models and GPUs that the planner knows by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..families.wan.vae import cost as vae_cost

Shape = tuple[int, int]  # a parameter's rows, and the bytes of one row
TEXT_TOKENS = 512  # Wan's pipelines pad every prompt to this length


@dataclass(frozen=True)
class TextEncoder:
    """A UMT5 encoder in bfloat16. The fields are named as in its config, and the defaults are UMT5-XXL's."""

    vocab_size: int = 256384
    d_model: int = 4096
    d_kv: int = 64
    d_ff: int = 10240
    num_heads: int = 64
    num_layers: int = 24

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "TextEncoder":
        return TextEncoder(**{name: config[name] for name in vars(TextEncoder()) if config.get(name)})

    @property
    def weight_bytes(self) -> int:
        layer = 4 * self.num_heads * self.d_kv + 3 * self.d_ff
        return 2 * self.d_model * (self.vocab_size + self.num_layers * layer)

    def peak_bytes(self, offloaded: bool) -> int:
        """The weights and activations on the GPU while a prompt is encoded. Offloaded, one layer is there at a time."""
        hidden = 2 * TEXT_TOKENS * self.d_model
        attention = TEXT_TOKENS**2 * (14 * self.num_heads + 12)
        activations = 6 * hidden + max(attention, 8 * TEXT_TOKENS * self.d_ff)
        if not offloaded:
            return self.weight_bytes + activations
        return max(2 * self.d_model * self.vocab_size + hidden, 2 * self.d_model * self.d_ff + activations)


@dataclass(frozen=True)
class Model:
    """The sizes of a Wan pipeline's parts. The defaults are T2V-A14B's."""

    layers: int = 40
    heads: int = 40
    head_dim: int = 128
    ffn_dim: int = 13824
    in_channels: int = 16
    out_channels: int = 16
    text_dim: int = 4096
    experts: int = 2
    pixels_a_token: int = 16
    frames_a_token: int = 4
    per_token_timesteps: bool = False
    image_dim: int = 0  # Wan2.1's I2V also attends to an embedding of the image, which has this width
    image_encoder_bytes: int = 0
    vae: Mapping[str, Any] = field(default_factory=lambda: vae_cost.CONFIGS["A14B"])
    text_encoder: TextEncoder = field(default_factory=TextEncoder)

    @staticmethod
    def from_config(config: dict[str, Any], **rest: Any) -> "Model":
        renamed = {"num_layers": "layers", "num_attention_heads": "heads", "attention_head_dim": "head_dim"}
        names = renamed | {name: name for name in ("ffn_dim", "in_channels", "out_channels", "text_dim", "image_dim")}
        return Model(**{ours: config[theirs] for theirs, ours in names.items() if config.get(theirs)}, **rest)

    @property
    def dim(self) -> int:
        return self.heads * self.head_dim

    def tokens(self, frames: int, height: int, width: int) -> int:
        latent_frames = (frames - 1) // self.frames_a_token + 1
        return latent_frames * (height // self.pixels_a_token) * (width // self.pixels_a_token)

    def block_shapes(self, fp8: bool = False) -> list[Shape]:
        """The modulation table and the affine norm stay float32.

        In fp8, a matrix takes a byte for each number and a float32 scale for each row.
        """
        dim, projections = self.dim, 10 if self.image_dim else 8
        sizes = [*projections * [(dim, dim)], (self.ffn_dim, dim), (dim, self.ffn_dim)]
        matrices = [(outputs, inputs + 4 if fp8 else 2 * inputs) for outputs, inputs in sizes]
        biases = [(outputs, 2) for outputs, _ in sizes]
        return [*matrices, *biases, *projections // 2 * [(dim, 2)], *2 * [(dim, 4)], (1, 6 * dim * 4)]

    @property
    def outer_shapes(self) -> list[Shape]:
        """The embedders and the output layer. The time embedder and the modulation table stay float32."""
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


def _linear(outputs: int, inputs: int, itemsize: int = 2) -> list[Shape]:
    return [(outputs, inputs * itemsize), (outputs, itemsize)]


def slice_bytes(shapes: list[Shape], ranks: int) -> int:
    """One rank's share of these parameters, which lie end to end. Each, and each share, is padded to 256 bytes."""
    total = sum(-(-rows * row_bytes // 256) for rows, row_bytes in shapes)
    return -(-total // ranks) * 256


MODELS = {
    "T2V-A14B": Model(),
    "I2V-A14B": Model(in_channels=36),
    "TI2V-5B": Model(
        30, 24, 128, 14336, 48, 48, experts=1, pixels_a_token=32, per_token_timesteps=True, vae=vae_cost.CONFIGS["5B"]
    ),
}


@dataclass(frozen=True)
class Gpu:
    memory: float  # bytes
    matmul: float  # sustained bf16 FLOP/s
    attention: float
    bandwidth: float  # bytes/s of its own memory
    link: float  # bytes/s that one GPU can send to others in its node
    nvlink: bool
    fp8: bool = True  # whether it has an fp8 matmul


# The H100's FLOP/s are published measurements; all other rates are estimates from data sheets. None is ours.
GPUS = {
    "h100": Gpu(81559 * 2**20, 790e12, 648e12, 3e12, 340e9, True),
    "h200": Gpu(141e9, 790e12, 648e12, 4.3e12, 340e9, True),
    "b200": Gpu(180e9, 1500e12, 1300e12, 7e12, 700e9, True),
    "a100": Gpu(80e9, 250e12, 200e12, 1.8e12, 220e9, True, fp8=False),
    "a100-40": Gpu(40e9, 250e12, 200e12, 1.4e12, 220e9, True, fp8=False),
    "l40s": Gpu(48e9, 250e12, 180e12, 0.75e12, 25e9, False),
    "rtx5090": Gpu(32e9, 200e12, 180e12, 1.6e12, 25e9, False),
    "rtx4090": Gpu(24e9, 160e12, 150e12, 0.9e12, 12e9, False),
    "rtx3090": Gpu(24e9, 70e12, 65e12, 0.85e12, 12e9, False, fp8=False),
    "rtx5080": Gpu(16e9, 110e12, 100e12, 0.85e12, 25e9, False),
    "rtx4080": Gpu(16e9, 95e12, 90e12, 0.65e12, 12e9, False),
}
HOST_LINK = 25e9  # bytes/s from host memory to one GPU


def gpu_like(product_name: str, nvlink: bool) -> Gpu:
    """The entry for a card as CUDA names it. A card that is not listed is taken for the commonest with its links."""
    name = product_name.lower().replace(" ", "")
    return GPUS[next((key for key in GPUS if key in name), "a100" if nvlink else "rtx4090")]
