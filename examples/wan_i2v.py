"""Image to video, with the two guidance passes on two halves of the ranks.

    torchrun --nproc-per-node 4 examples/wan_i2v.py cat.jpg [Wan-AI/Wan2.2-I2V-A14B-Diffusers]

With no model named, it runs seqpar's small built-in one.
"""

import sys

import torch
from diffusers import WanImageToVideoPipeline
from diffusers.utils import load_image
from shared import load, save

import seqpar

mesh = seqpar.init(cfg=2)
pipe, settings = load(WanImageToVideoPipeline, sys.argv[2:], mesh.device)
seqpar.parallelize(pipe, mesh)  # both experts, and the VAE

noise = torch.Generator().manual_seed(0)
video = pipe(load_image(sys.argv[1]), "a red circle moving right", generator=noise, output_type="pil", **settings)
if torch.distributed.get_rank() == 0:  # each half has a mesh.rank 0
    save(pipe, video.frames[0], "i2v.gif")
