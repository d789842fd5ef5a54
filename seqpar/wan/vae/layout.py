"""The layers of Wan's VAE in the order that they run, and the rows that each needs to make a band of the result.

This is arithmetic on the VAE's config alone. The code that runs bands and the cost model both follow it.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ...shards import shard_lengths

Stage = Literal["encode", "decode"]
Kind = Literal["conv", "norm", "residual", "attention", "up", "down"]

# The defaults of diffusers' AutoencoderKLWan.
DEFAULTS: dict[str, Any] = {
    "base_dim": 96,
    "decoder_base_dim": None,
    "z_dim": 16,
    "dim_mult": [1, 2, 4, 4],
    "num_res_blocks": 2,
    "temperal_downsample": [False, True, True],
    "is_residual": False,
    "in_channels": 3,
    "out_channels": 3,
    "patch_size": None,
}


@dataclass(frozen=True)
class Layer:
    """One layer of the encoder or decoder."""

    path: str  # the submodule's name in the encoder or decoder
    kind: Kind
    channels_in: int
    channels_out: int
    scale: int  # the rows of its input for each latent row
    temporal: bool = False  # an "up" or "down" layer that also doubles or halves the frames


@dataclass(frozen=True)
class Block:
    """Consecutive layers, with an optional shortcut around them."""

    layers: tuple[Layer, ...]
    shortcut: str | None = None  # the submodule that resamples the block's input, which is then added to its output


class VaeLayout(NamedTuple):
    """An encoder runs `banded` and then `whole`; a decoder runs `whole` and then `banded`."""

    whole: list[Block]  # at the latents' resolution. They include the attention, which reads every row
    banded: list[Block]  # convolutions only, at the higher resolutions, where nearly all of the memory goes
    patch: int  # the pixels along one side of a patch, which the VAE folds into channels
    pixels_per_latent: int  # along one side


class Window(NamedTuple):
    """The rows of its input that a layer reads, and the rows of its output that are right and are needed later."""

    reads: range
    keeps: range


def layout(config: Mapping[str, Any], stage: Stage) -> VaeLayout:
    config = DEFAULTS | dict(config)
    whole, banded = _encoder(config) if stage == "encode" else _decoder(config)
    patch = config["patch_size"] or 1
    return VaeLayout(whole, banded, patch, patch * 2 ** (len(config["dim_mult"]) - 1))


def _encoder(config: Mapping[str, Any]) -> tuple[list[Block], list[Block]]:
    dims = [config["base_dim"] * factor for factor in (1, *config["dim_mult"])]
    scale, residual, index = 2 ** (len(dims) - 2), config["is_residual"], itertools.count()
    first = Block((Layer("conv_in", "conv", config["in_channels"], dims[0], scale),))
    whole: list[Block] = []
    banded = [first]
    for level, (channels, out) in enumerate(itertools.pairwise(dims)):
        layers, name = [], f"down_blocks.{level}"
        for i in range(config["num_res_blocks"]):
            path = f"{name}.resnets.{i}" if residual else f"down_blocks.{next(index)}"
            layers.append(Layer(path, "residual", out if i else channels, out, scale))
        if scale > 1:
            path = f"{name}.downsampler" if residual else f"down_blocks.{next(index)}"
            layers.append(Layer(path, "down", out, out, scale, config["temperal_downsample"][level]))
        blocks = [Block(tuple(layers), f"{name}.avg_shortcut")] if residual else [Block((x,)) for x in layers]
        (banded if scale > 1 else whole).extend(blocks)
        scale //= 2
    return [*whole, _middle(dims[-1]), *_output(dims[-1], 2 * config["z_dim"], 1)], banded


def _decoder(config: Mapping[str, Any]) -> tuple[list[Block], list[Block]]:
    base = config["decoder_base_dim"] or config["base_dim"]
    dims = [base * factor for factor in reversed(config["dim_mult"])]
    channels, residual, banded = dims[0], config["is_residual"], []
    for level, out in enumerate(dims):
        layers, name, last = [], f"up_blocks.{level}", level == len(dims) - 1
        for i in range(config["num_res_blocks"] + 1):
            layers.append(Layer(f"{name}.resnets.{i}", "residual", out if i else channels, out, 2**level))
        if not last:
            path, channels = (f"{name}.upsampler", out) if residual else (f"{name}.upsamplers.0", out // 2)
            layers.append(Layer(path, "up", out, channels, 2**level, config["temperal_downsample"][-1 - level]))
        banded.append(Block(tuple(layers), f"{name}.avg_shortcut" if residual and not last else None))
    whole = [Block((Layer("conv_in", "conv", config["z_dim"], dims[0], 1),)), _middle(dims[0])]
    return whole, banded + _output(dims[-1], config["out_channels"], 2 ** (len(dims) - 1))


def _middle(channels: int) -> Block:
    kinds: dict[str, Kind] = {"resnets.0": "residual", "attentions.0": "attention", "resnets.1": "residual"}
    return Block(tuple(Layer(f"mid_block.{name}", kind, channels, channels, 1) for name, kind in kinds.items()))


def _output(channels: int, out: int, scale: int) -> list[Block]:
    layers = Layer("norm_out", "norm", channels, channels, scale), Layer("conv_out", "conv", channels, out, scale)
    return [Block((layer,)) for layer in layers]


def output_rows(layer: Layer, rows: range) -> range:
    """The rows that a layer makes from these rows of input, including those at the edges that lack a neighbour."""
    if layer.kind == "up":
        return range(2 * rows.start, 2 * rows.stop)
    if layer.kind == "down":
        return range(rows.start // 2, rows.stop // 2)
    return rows


def windows(blocks: Sequence[Block], band: range, latent_rows: int) -> dict[Layer, Window]:
    """What each layer must read so that the last one's output is exact over `band`, a range of latent rows."""
    layers = [layer for block in blocks for layer in block.layers]
    scale = layers[-1].scale
    keeps, found = output_rows(layers[-1], range(band.start * scale, band.stop * scale)), {}
    for layer in reversed(layers):
        if layer.kind == "up":  # each row is doubled, and a convolution of 3 rows follows
            start, stop = (keeps.start - 1) // 2, keeps.stop // 2 + 1
        elif layer.kind == "down":  # output row i is made from input rows 2i to 2i + 2
            start, stop = 2 * keeps.start, 2 * keeps.stop + 1
        else:
            reach = {"norm": 0, "conv": 1, "residual": 2}[layer.kind]
            start, stop = keeps.start - reach, keeps.stop + reach
        found[layer] = Window(range(max(start, 0), min(stop, latent_rows * layer.scale)), keeps)
        keeps = found[layer].reads
    return found


def split_rows(latent_rows: int, ranks: int, bands: int) -> list[list[range]]:
    """Each rank's bands of latent rows. A rank that has fewer rows than `bands` runs each row as a band."""
    return [_split(rows, bands) for rows in _split(range(latent_rows), ranks)]


def _split(rows: range, parts: int) -> list[range]:
    edges = itertools.accumulate(shard_lengths(len(rows), min(parts, len(rows))), initial=rows.start)
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]
