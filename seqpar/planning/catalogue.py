"""The models and GPUs that the planner knows by name."""

from dataclasses import dataclass
from typing import Any

Shape = tuple[int, int]  # a parameter's rows, and the bytes of one row


@dataclass(frozen=True)
class Model:
    """A Wan transformer; the defaults are T2V-A14B's."""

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

    @staticmethod
    def from_config(config: dict[str, Any], **rest: Any) -> "Model":
        renamed = {"num_layers": "layers", "num_attention_heads": "heads", "attention_head_dim": "head_dim"}
        names = renamed | {name: name for name in ("ffn_dim", "in_channels", "out_channels", "text_dim")}
        return Model(**{ours: config[theirs] for theirs, ours in names.items() if config.get(theirs)}, **rest)

    @property
    def dim(self) -> int:
        return self.heads * self.head_dim

    @property
    def block_shapes(self) -> list[Shape]:
        """The modulation table and the affine norm stay float32."""
        dim, feed_forward = self.dim, [*_linear(self.ffn_dim, self.dim), *_linear(self.dim, self.ffn_dim)]
        return [*8 * _linear(dim, dim), *4 * [(dim, 2)], *feed_forward, *2 * [(dim, 4)], (1, 6 * dim * 4)]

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
    "TI2V-5B": Model(30, 24, 128, 14336, 48, 48, experts=1, pixels_a_token=32, per_token_timesteps=True),
}


@dataclass(frozen=True)
class Gpu:
    memory: float  # bytes
    matmul: float  # sustained bf16 FLOP/s
    attention: float
    bandwidth: float  # bytes/s of its own memory
    link: float  # bytes/s that one GPU can send to others in its node
    nvlink: bool


# The H100's FLOP/s are published measurements; all other rates are estimates from data sheets. None is ours.
GPUS = {
    "h100": Gpu(81559 * 2**20, 790e12, 648e12, 3e12, 340e9, True),
    "h200": Gpu(141e9, 790e12, 648e12, 4.3e12, 340e9, True),
    "b200": Gpu(180e9, 1500e12, 1300e12, 7e12, 700e9, True),
    "a100": Gpu(80e9, 250e12, 200e12, 1.8e12, 220e9, True),
    "a100-40": Gpu(40e9, 250e12, 200e12, 1.4e12, 220e9, True),
    "l40s": Gpu(48e9, 250e12, 180e12, 0.75e12, 25e9, False),
    "rtx5090": Gpu(32e9, 200e12, 180e12, 1.6e12, 25e9, False),
    "rtx4090": Gpu(24e9, 160e12, 150e12, 0.9e12, 12e9, False),
}
HOST_LINK = 25e9  # bytes/s from host memory to one GPU
