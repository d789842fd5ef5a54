"""Image to video with Wan2.2, on any number of cards of 16 GB or more. It writes i2v.mp4.

    torchrun --nproc-per-node 4 examples/wan_i2v.py cat.jpg [Wan-AI/Wan2.2-I2V-A14B-Diffusers]

With no model named, it runs seqpar's small built-in one.
"""

import argparse
import os

import seqpar

parser = argparse.ArgumentParser()
parser.add_argument("image", help="the first frame")
parser.add_argument("model", nargs="?", help="a hub id or a diffusers folder")
arguments = parser.parse_args()

# With an even number of ranks, each half of them runs one of the two guidance passes.
has_two_halves = int(os.environ.get("WORLD_SIZE", 1)) % 2 == 0
with seqpar.Generator(arguments.model, enable_cfg_parallel=has_two_halves, output_path=".") as model:
    model.generate("a red circle moving right", image_path=arguments.image, seed=0, output_file_name="i2v.mp4")
