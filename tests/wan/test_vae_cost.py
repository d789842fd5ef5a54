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
    work = vae_cost.work(CONFIGS[name], stage, *job, dtype.itemsize, is_still=True)
    assert work.flop == pytest.approx(traced.flop, rel=0.01)
    if name != "tiny" and frames > 1:  # what is done once a call, such as the weights' checksum, is not modelled
        assert work.moved_bytes == pytest.approx(traced.traffic.moved_bytes.total(), rel=0.1)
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
def test_a_longer_video_takes_no_more_memory_to_decode():
    assert check("tiny", "decode", 41, 1, 1).peak < 1.05 * check("tiny", "decode", 13, 1, 1).peak


@pytest.mark.slow
def test_a_first_frame_takes_at_most_30_percent_of_the_convolutions_arithmetic():
    """The attention, in each of the 21 chunks, comes after the last layer that settles."""
    attention = 21 * 4 * 384 * (12 * 160) * (90 * 160)
    moving = vae_cost.work(CONFIGS["A14B"], "encode", 81, 720, 1280, 8).flop
    assert check("A14B", "encode", 81, 8, 1).flop - attention < 0.3 * (moving - attention)


def test_a_chunk_on_one_of_8_ranks_moves_at_most_7_5_gb_between_its_convolutions_and_is_gathered_once():
    shorter, longer = (trace("A14B", "decode", frames, 720, 1280, 8, dtype=torch.bfloat16) for frames in (5, 9))
    assert longer.traffic.bytes_outside({"convolution"}) - shorter.traffic.bytes_outside({"convolution"}) < 7.5e9
    # Each of 33 convolutions exchanges its edges, the attention gathers its keys, and the frames go to rank 0.
    assert (longer.chunks_delivered, longer.exchanges - shorter.exchanges) == (3, 33 + 1 + 1)


@pytest.mark.parametrize("stage", ["encode", "decode"])
@pytest.mark.parametrize("name", FRAMES)
def test_a_whole_720p_video_fits_in_8_gb_for_little_more_arithmetic(name, stage):
    job = CONFIGS[name], stage, FRAMES[name], *SIZES[name]
    assert vae_cost.peak_bytes(*job, bands=3) < min(8e9, 0.65 * vae_cost.peak_bytes(*job))
    assert vae_cost.work(*job, bands=3).flop < 1.35 * vae_cost.work(*job).flop


def test_the_largest_decode_traced_in_bands():
    assert check("5B", "decode", 13, 1, 3).peak < 8e9


def test_bands_bring_the_built_in_vae_under_40_percent():
    assert check("tiny", "decode", 17, 1, 4).peak < 0.4 * check("tiny", "decode", 17, 1, 1).peak


@pytest.mark.parametrize(("height", "ranks", "last"), [(704, 1, 24), (704, 8, 6), (32, 4, 2), (16, 1, 1)])
def test_each_choice_of_bands_needs_less_memory_than_the_one_before(height, ranks, last):
    choices = vae_cost.band_choices(CONFIGS["5B"], "decode", height, ranks)
    peaks = [vae_cost.peak_bytes(CONFIGS["5B"], "decode", 121, height, 1280, ranks, bands) for bands in choices]
    assert (choices[0], choices[-1]) == (1, last) and peaks[-1] == min(peaks)
    # On 8 ranks, the extra rows of two bands take more than the bands save.
    assert peaks[ranks // 8 :] == sorted(set(peaks[ranks // 8 :]), reverse=True)
