"""The latents file: safetensors with one tensor, `latents`. Its metadata has what is needed to finish the video."""

import contextlib
import json
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ...options.declarations import Request
from ...weights.sources import Source

ENDING = ".latents.safetensors"
_METADATA_KEY = "seqpar"
_KEPT = ("fps", "seed")


def serialised(latents: Tensor, request: Request) -> bytes:
    metadata = {_METADATA_KEY: json.dumps({name: getattr(request, name) for name in _KEPT})}
    return safetensors.torch.save({"latents": latents.cpu().contiguous()}, metadata)


def saved_options(path: Path) -> Request:
    """The frame rate and the seed of the request that made the file. Earlier releases' files have neither."""
    metadata = Source("from_latents", path.parent).header(path.name).metadata
    with contextlib.suppress(ValueError, KeyError, TypeError):
        saved = json.loads(metadata[_METADATA_KEY])
        return Request().updated({name: saved[name] for name in _KEPT})
    return Request()
