"""The built-in model follows its prompt, by a check of the pixels."""

import itertools

import diffusers
import numpy as np
import pytest
import torch

from seqpar.families.wan.checkpoints import BUILT_IN

COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}


def seen_in(video):
    """(colour, direction) of the bright shape in (frames, height, width, 3) of 0 to 1."""
    bright = video.max(3) > 0.5
    if not bright.any((1, 2)).all():
        return None
    motion = np.argwhere(bright[-1]).mean(0) - np.argwhere(bright[0]).mean(0)
    colour = min(COLOURS, key=lambda name: np.linalg.norm(video[bright].mean(0) - COLOURS[name]))
    direction = max(DIRECTIONS, key=lambda name: motion @ DIRECTIONS[name])
    return (colour, direction) if motion @ DIRECTIONS[direction] > 15 else None


@pytest.mark.slow
def test_20_of_24_unseen_seeds_follow_the_prompt():
    pipe = diffusers.WanPipeline.from_pretrained(BUILT_IN).to(torch.float32)
    pipe.set_progress_bar_config(disable=True)
    scenes = list(itertools.islice(itertools.cycle(itertools.product(COLOURS, DIRECTIONS)), 24))
    videos = pipe(
        [f"a {colour} {('circle', 'square')[n % 3 % 2]} moving {way}" for n, (colour, way) in enumerate(scenes)],
        height=80, width=80, num_frames=17, num_inference_steps=12, guidance_scale=3.0,
        generator=[torch.Generator().manual_seed(1000 + n) for n in range(24)],
    ).frames  # fmt: skip
    right = sum(seen_in(video) == scene for video, scene in zip(videos, scenes))
    print(f"{right} of 24")
    assert right >= 20


def test_it_is_at_most_3_mb():
    assert sum(path.stat().st_size for path in BUILT_IN.rglob("*") if path.is_file()) <= 3e6
