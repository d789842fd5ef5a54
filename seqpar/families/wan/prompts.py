"""Rank 0 holds the text encoder, and all ranks get its embeddings."""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch
from torch import Tensor

from ...comm import Comm
from ...generate.prepare import Model
from ...options.declarations import Request
from ...planning.catalogue import TEXT_TOKENS
from ...weights import components


class Prompts:
    def __init__(self, model: Model, world: Comm) -> None:
        """The text encoder is loaded on the host, until `place_encoder` is called."""
        self._model, self._world = model, world
        self._pipeline: Any = None
        self._is_offloaded = False
        self._encode: Callable[[str], Tensor]
        if world.rank > 0:
            shape = 1, TEXT_TOKENS, model.checkpoint.transformer.get("text_dim", 4096)
            self._encode = lambda _: torch.empty(shape)
            return
        encoder = components.load(model.checkpoint, "text_encoder", model.dtype)
        tokenizer = components.load(model.checkpoint, "tokenizer")
        self._pipeline = diffusers.WanPipeline(tokenizer, encoder, vae=None, scheduler=None)
        self._encode = functools.lru_cache(4)(self._run_encoder)  # the negative prompt seldom changes

    def place_encoder(self, offload: bool) -> None:
        """Once the encoder has been offloaded, it stays on the host."""
        if self._pipeline is not None and not self._is_offloaded:
            components.move(self._pipeline.text_encoder, self._world.device, offload)
            self._is_offloaded = offload

    def encode_all(self, requests: Sequence[Request]) -> None:
        """Encode the prompts of the only requests that will come, and free the encoder."""
        if self._pipeline is not None:
            texts = dict.fromkeys(text for request in requests for text in _texts(request).values())
            self._encode = {text: self._run_encoder(text) for text in texts}.__getitem__
            self._pipeline = None
            gc.collect()

    def share(self, request: Request) -> dict[str, Tensor]:
        """As the pipeline's arguments."""
        return {
            name: self._world.broadcast(self._encode(text).to(self._world.device, self._model.dtype))
            for name, text in _texts(request).items()
        }

    def _run_encoder(self, text: str) -> Tensor:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": TEXT_TOKENS}
        return self._pipeline.encode_prompt(text, device=self._world.device, **options)[0].cpu()


def _texts(request: Request) -> dict[str, str]:
    """By the pipeline's argument. There is no negative prompt without guidance."""
    texts = {"prompt_embeds": request.prompt, "negative_prompt_embeds": request.negative_prompt}
    return {name: text for name, text in texts.items() if text is not None}
