"""Text and image to video over a ring, checked first against one device.

    torchrun --nproc-per-node 4 examples/wan_ti2v.py cat.jpg [Wan-AI/Wan2.2-TI2V-5B-Diffusers]

With no model named, it runs seqpar's small built-in one.
"""

import sys

import torch
from diffusers import WanImageToVideoPipeline
from diffusers.utils import load_image
from shared import load, save

import seqpar

mesh = seqpar.init(ulysses=1)
pipe, settings = load(WanImageToVideoPipeline, sys.argv[2:], mesh.device)
handle = seqpar.parallelize(pipe, mesh)

inputs = {"image": load_image(sys.argv[1]), "prompt": "a red circle moving right", **settings}
report = handle.verify(**inputs | {"num_inference_steps": 1}, output_type="latent")
video = pipe(**inputs, generator=torch.Generator().manual_seed(0), output_type="pil")
if mesh.rank == 0:
    print(report)
    save(pipe, video.frames[0], "ti2v.gif")
