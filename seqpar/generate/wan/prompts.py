"""Rank 0 holds the text encoder, and all ranks get its embeddings."""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch
from torch import Tensor

from ...comm import Comm
from .. import components
from ..model import Model
from ..settings import Request

TEXT_TOKENS = 512  # as the pipelines pad their prompts


class Prompts:
    def __init__(self, model: Model, world: Comm, only: Sequence[Request] | None) -> None:
        """If `only` these requests will come, they are encoded at once, and the encoder is freed."""
        self._model, self._world = model, world
        self._encode: Callable[[str], Tensor]
        if world.rank > 0:
            shape = 1, TEXT_TOKENS, model.checkpoint.transformer.get("text_dim", 4096)
            self._encode = lambda _: torch.empty(shape)
        elif only is None:
            self._encode = functools.lru_cache(4)(self._encoder())  # the negative prompt seldom changes
        else:
            texts = list(dict.fromkeys(text for request in only for text in _texts(request).values()))
            self._encode = dict(zip(texts, map(self._encoder(), texts))).__getitem__
            gc.collect()

    def share(self, request: Request) -> dict[str, Tensor]:
        """As the pipeline's arguments."""
        return {
            name: self._world.broadcast(self._encode(text).to(self._world.device, self._model.dtype))
            for name, text in _texts(request).items()
        }

    def _encoder(self) -> Callable[[str], Tensor]:
        model, device = self._model, self._world.device
        encoder = components.load(model.checkpoint, "text_encoder", model.dtype)
        components.move(encoder, device, model.setup.text_encoder_cpu_offload)
        tokenizer = components.load(model.checkpoint, "tokenizer")
        pipeline = diffusers.WanPipeline(tokenizer, encoder, vae=None, scheduler=None)
        options: dict[str, Any] = {"do_classifier_free_guidance": False, "max_sequence_length": TEXT_TOKENS}
        return lambda text: pipeline.encode_prompt(text, device=device, **options)[0].cpu()


def _texts(request: Request) -> dict[str, str]:
    """By the pipeline's argument. There is no negative prompt without guidance."""
    texts = {"prompt_embeds": request.prompt, "negative_prompt_embeds": request.negative_prompt}
    return {name: text for name, text in texts.items() if text is not None}
