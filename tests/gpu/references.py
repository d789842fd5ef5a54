"""What a request's latents are compared with."""

import diffusers
import torch

from scripts.support import oracle
from seqpar.families.wan.checkpoints import BUILT_IN


def closeness_to_stock(request, seed, **config):
    """A function that checks the built-in model's latents, made in bfloat16, against stock diffusers' in float32.

    Denoising amplifies rounding, so the bound is measured: twice the error of stock diffusers in bfloat16.
    """

    def stock(dtype):
        pipeline = diffusers.WanPipeline.from_pretrained(BUILT_IN, torch_dtype=dtype, **config)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline(**request, generator=torch.Generator().manual_seed(seed), output_type="latent").frames

    exact = stock(torch.float32)
    rounding = oracle.relative_l2(stock(torch.bfloat16), exact)
    assert rounding < 0.1, "this request amplifies rounding too much to compare anything"

    def check(latents):
        assert oracle.relative_l2(latents, exact) < 2 * rounding

    return check
