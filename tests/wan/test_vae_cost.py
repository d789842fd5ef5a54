"""The cost model of Wan's VAE, held to traces at real size."""

import diffusers
import pytest
import torch

from scripts.support.vae_traces import CONFIGS, build, trace
from seqpar.wan.vae import cost as vae_cost

SIZES = {"A14B": (720, 1280), "5B": (704, 1280), "tiny": (320, 320)}
FRAMES = {"A14B": 81, "5B": 121}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_weights(name, dtype):
    expected = sum(p.nbytes for p in build(name, dtype).parameters())
    assert vae_cost.weight_bytes(CONFIGS[name], dtype.itemsize) == expected


def test_missing_keys_take_diffusers_defaults():
    with torch.device("meta"):
        defaults = diffusers.AutoencoderKLWan().config
    assert {key: defaults[key] for key in CONFIGS["A14B"]} == CONFIGS["A14B"]
    assert vae_cost.peak_bytes({}, "decode", 9, 64, 64) == vae_cost.peak_bytes(defaults, "decode", 9, 64, 64)


def check(name, stage, frames, ranks, bands, dtype=torch.float32):
    job = frames, *SIZES[name], ranks, bands
    # In bands, the first rank is not the fullest, as its first band needs no extra rows above it.
    traced = trace(name, stage, *job, dtype, rank=int(bands > 1 and ranks > 1))
    assert 1 <= vae_cost.peak_bytes(CONFIGS[name], stage, *job, dtype.itemsize) / traced.peak < 1.05
    assert vae_cost.flop(CONFIGS[name], stage, *job) == pytest.approx(traced.flop, rel=0.01)
    return traced


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frames", "ranks", "bands"), [(1, 1, 1), (5, 1, 1), (13, 1, 1), (9, 3, 1), (1, 1, 3), (9, 3, 2)]
)
@pytest.mark.parametrize("stage", ["encode", "decode"])
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.exhaustive
def test_peak_and_arithmetic_match_a_trace(name, stage, frames, ranks, bands):
    check(name, stage, frames, ranks, bands)


@pytest.mark.parametrize(("ranks", "bands"), [(1, 1), (2, 2)])
@pytest.mark.parametrize("name", FRAMES)
def test_a_bfloat16_decoder(name, ranks, bands):
    check(name, "decode", 9, ranks, bands, torch.bfloat16)


@pytest.mark.slow
def test_a_long_video_of_a_small_vae_peaks_as_it_becomes_uint8():
    check("tiny", "decode", 81, 1, 1)


@pytest.mark.parametrize("stage", ["encode", "decode"])
@pytest.mark.parametrize("name", FRAMES)
def test_a_whole_720p_video_fits_in_8_gb_for_little_more_arithmetic(name, stage):
    job = CONFIGS[name], stage, FRAMES[name], *SIZES[name]
    assert vae_cost.peak_bytes(*job, bands=3) < 8e9 < vae_cost.peak_bytes(*job)
    assert vae_cost.flop(*job, bands=3) < 1.35 * vae_cost.flop(*job)


def test_the_largest_decode_traced_in_bands():
    assert check("5B", "decode", 13, 1, 3).peak < 8e9


def test_bands_bring_the_built_in_vae_under_a_third():
    assert check("tiny", "decode", 17, 1, 4).peak < check("tiny", "decode", 17, 1, 1).peak / 3


@pytest.mark.parametrize(("height", "ranks", "last"), [(704, 1, 24), (704, 8, 6), (32, 4, 2), (16, 1, 1)])
def test_each_choice_of_bands_needs_less_memory_than_the_one_before(height, ranks, last):
    choices = vae_cost.band_choices(CONFIGS["5B"], "decode", height, ranks)
    peaks = [vae_cost.peak_bytes(CONFIGS["5B"], "decode", 121, height, 1280, ranks, bands) for bands in choices]
    assert (choices[0], choices[-1]) == (1, last) and peaks == sorted(set(peaks), reverse=True)
