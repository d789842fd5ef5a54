"""Text to video: a stock diffusers pipeline, and one line to spread it.

    torchrun --nproc-per-node 4 examples/wan_t2v.py [Wan-AI/Wan2.2-T2V-A14B-Diffusers]

With no model named, it runs seqpar's small built-in one.
"""

import sys

import torch
from diffusers import WanPipeline
from shared import load, save

import seqpar

mesh = seqpar.init()
pipe, settings = load(WanPipeline, sys.argv[1:], mesh.device)
seqpar.parallelize(pipe, mesh)

# Every rank must draw the same noise.
video = pipe("a red circle moving right", generator=torch.Generator().manual_seed(0), output_type="pil", **settings)
if mesh.rank == 0:
    save(pipe, video.frames[0], "t2v.gif")
