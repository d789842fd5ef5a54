"""Encode prompts on rank 0, which alone holds the text encoder, and broadcast the embeddings."""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch
from torch import Tensor

from ...comm import Comm
from ...options.declarations import Request
from ...planning.model_sizes import TEXT_TOKENS
from ...weights import components
from ..base import LoadConfig


class PromptEncoder:
    def __init__(self, config: LoadConfig, world: Comm) -> None:
        """The text encoder is loaded on the host, until `place_encoder` is called."""
        self._config, self._world = config, world
        self._pipeline: Any = None
        self._is_offloaded = False
        self._encode: Callable[[str], Tensor]
        if world.rank > 0:
            shape = 1, TEXT_TOKENS, config.checkpoint.denoiser_config.get("text_dim", 4096)
            self._encode = lambda _: torch.empty(shape)
            return
        encoder = components.load(config.checkpoint, "text_encoder", config.dtype)
        tokenizer = components.load(config.checkpoint, "tokenizer")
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

    def embeddings(self, request: Request) -> dict[str, Tensor]:
        """The request's embeddings on every rank, as keyword arguments for the pipeline."""
        return {
            name: self._world.broadcast(self._encode(text).to(self._world.device, self._config.dtype))
            for name, text in _texts(request).items()
        }

    def _run_encoder(self, text: str) -> Tensor:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": TEXT_TOKENS}
        return self._pipeline.encode_prompt(text, device=self._world.device, **options)[0].cpu()


def _texts(request: Request) -> dict[str, str]:
    """The prompts, by the pipeline's argument for each one's embedding. Only a guided request has a negative prompt."""
    texts = {"prompt_embeds": request.prompt, "negative_prompt_embeds": request.negative_prompt}
    return {name: text for name, text in texts.items() if text is not None}
