"""Text and image to video with Wan2.2's 5B model, on any number of cards of 16 GB or more. It writes ti2v.mp4.

    torchrun --nproc-per-node 4 examples/wan_ti2v.py cat.jpg [Wan-AI/Wan2.2-TI2V-5B-Diffusers]

With no model named, it runs seqpar's small built-in one.
"""

import argparse

import seqpar

parser = argparse.ArgumentParser()
parser.add_argument("image", help="the first frame")
parser.add_argument("model", nargs="?", help="a hub id or a diffusers folder")
arguments = parser.parse_args()

# With no Ulysses, the ranks form a ring, which takes any number of heads.
with seqpar.Generator(arguments.model, ulysses_degree=1, output_path=".") as model:
    result = model.generate(
        "a red circle moving right", image_path=arguments.image, seed=0, output_file_name="ti2v.mp4"
    )
print(f"{result.path} took {result.timings['total']:.1f} s")
