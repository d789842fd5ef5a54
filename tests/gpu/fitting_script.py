"""Run by test_fitting.py on a GPU. Each function prints its findings as one line of JSON."""

import contextlib
import io
import json
import os
import sys
from unittest import mock

import numpy as np
import torch

import seqpar
from seqpar.cli.main import main
from seqpar.generate.saving.outputs import Output
from tests.support import wan


@contextlib.contextmanager
def watching():
    """Yields a dict that ends up with the peak of GPU memory, the log, and the frames before they are compressed."""
    seen, write = {}, Output.write

    def keep_frames(output, media, *rest):
        seen["frames"] = np.stack(list(media.clips[0].frames)).astype(np.int16)
        return write(output, media, *rest)

    torch.cuda.reset_peak_memory_stats()
    with mock.patch.object(Output, "write", keep_frames), contextlib.redirect_stdout(io.StringIO()) as log:
        yield seen
    plans = [line for line in log.getvalue().splitlines() if line.startswith("seqpar: memory:")]
    seen |= {"peak": torch.cuda.max_memory_allocated(), "plan": plans[-1]}


def compared(found, expected):
    difference = np.abs(found.pop("frames") - expected["frames"])
    return found | {"largest difference": int(difference.max()), "mean difference": float(difference.mean())}


def half_the_peak():
    words = ["generate", "--height=320", "--width=320", "--seed=0", "--num-inference-steps=2", "--fuse-norms=false"]
    with watching() as free:
        assert main(words) == 0
    with watching() as limited:
        assert main([*words, f"--max-gpu-memory={free['peak'] / 2e9}"]) == 0
    print(json.dumps(compared(limited, free) | {"unconstrained peak": free["peak"]}))


def growing_requests(budget):
    """A loaded model whose weights fit beside a small request and not beside a large one."""
    wan.pipeline("I2V", ffn_dim=8192, num_layers=8).save_pretrained("model")
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # so it runs in this process
    defaults = {"image_path": wan.picture(), "height": 32, "width": 32, "num_frames": 5, "seed": 0}
    defaults |= {"num_inference_steps": 2, "guidance_scale": 1, "boundary_ratio": 0.9, "fuse_norms": False}
    requests, runs = ({}, {"height": 272, "width": 272}, {}), {}
    for limit in (None, float(budget)):
        with seqpar.Generator("model", max_gpu_memory=limit, **defaults) as model:
            for request in requests:
                with watching() as seen:
                    model.generate(wan.PROMPT, **request)
                runs.setdefault(limit, []).append(seen)
            if limit is not None:
                try:
                    model.generate(wan.PROMPT, height=1024, width=1024)
                except ValueError as error:
                    refusal = str(error)
    print(json.dumps({"requests": list(map(compared, runs[float(budget)], runs[None])), "refusal": refusal}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
