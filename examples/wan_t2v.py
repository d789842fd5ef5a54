"""Text to video with Wan2.2, on any number of cards of 16 GB or more. It writes t2v.mp4.

    torchrun --nproc-per-node 4 examples/wan_t2v.py [Wan-AI/Wan2.2-T2V-A14B-Diffusers]

With no model named, it runs seqpar's small built-in one.
"""

import argparse

import seqpar

parser = argparse.ArgumentParser()
parser.add_argument("model", nargs="?", help="a hub id or a diffusers folder")
arguments = parser.parse_args()

# The sampling settings default to those of Wan's makers, and the weights are placed so that the request fits the cards.
with seqpar.Generator(arguments.model, output_path=".") as model:
    model.generate("a red circle moving right", seed=0, output_file_name="t2v.mp4")
