"""Pipelines with sound, on torchrun's ranks with streamed weights, against stock diffusers on one GPU."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import seqpar
from scripts import pipeline_zoo
from seqpar.options.declarations import Request

STREAMED = {"dit_layerwise_offload": True, "text_encoder_cpu_offload": True, "vae_cpu_offload": True}


@pytest.mark.parametrize("name", ["LTX2Pipeline", "MiniMaxH3ModularPipeline"])
def test_streamed_weights_give_stocks_frames_and_sound(name, tmp_path, capsys):
    """In bfloat16, so they must be about as close to stock's float32 result as stock's own bfloat16 result is."""
    device, folder = seqpar.init().device, [tmp_path]
    if dist.get_rank() == 0:
        pipeline_zoo.save(name, tmp_path / "model")
    dist.broadcast_object_list(folder)
    model, call = folder[0] / "model", dict(pipeline_zoo.SETUPS[name].call)
    request = {key: call.pop(key) for key in list(call) if key in Request.options()} | {"pipeline_args": call}
    with seqpar.Generator(model, output_path=folder[0], **STREAMED) as generator:
        result = generator.generate(**request, seed=7, return_frames=True)
    if dist.get_rank() == 0:
        assert "weights streamed" in capsys.readouterr().out
        exact = pipeline_zoo.run_stock(name, model, 7)
        stock = pipeline_zoo.run_stock(name, model, 7, device, torch.bfloat16)
        # Rounding frames to 8 bits moves them by a quarter of a level on average.
        for found, field, rounding in ((result.frames / 255, "pixels", 0.25 / 255), (result.sound.samples, "audio", 0)):
            expected, alike = getattr(exact, field).reshape(found.shape), getattr(stock, field).reshape(found.shape)
            assert (
                np.abs(found - expected).mean() < 2 * np.abs(alike - expected).mean() + rounding < expected.std() / 10
            )
    dist.barrier()
