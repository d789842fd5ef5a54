"""Encode prompts on rank 0, which alone holds the text encoder, and broadcast the embeddings."""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor

from ...comm import Comm
from ...options.declarations import Request
from ...planning.model_sizes import TEXT_TOKENS
from ...weights import components
from ..base import LoadConfig


class Prompt(NamedTuple):
    text: str
    tokens: int  # it is cut or padded to this length


class PromptEncoder:
    def __init__(self, config: LoadConfig, world: Comm) -> None:
        """The text encoder is loaded on the host, until `place_encoder` is called."""
        self._config, self._world = config, world
        self._pipeline: Any = None
        self._is_offloaded = False
        self._encode: Callable[[Prompt], Tensor]
        if world.rank > 0:
            width = config.checkpoint.denoiser_config.get("text_dim", 4096)
            self._encode = lambda prompt: torch.empty(1, prompt.tokens, width)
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
            prompts = dict.fromkeys(prompt for request in requests for prompt in _prompts(request).values())
            self._encode = {prompt: self._run_encoder(prompt) for prompt in prompts}.__getitem__
            self._pipeline = None
            gc.collect()

    def embeddings(self, request: Request) -> dict[str, Tensor]:
        """The request's embeddings on every rank, as keyword arguments for the pipeline."""
        return {
            name: self._world.broadcast(self._encode(prompt).to(self._world.device, self._config.dtype))
            for name, prompt in _prompts(request).items()
        }

    def _run_encoder(self, prompt: Prompt) -> Tensor:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": prompt.tokens}
        return self._pipeline.encode_prompt(prompt.text, device=self._world.device, **options)[0].cpu()


def _prompts(request: Request) -> dict[str, Prompt]:
    """The prompts, by the pipeline's argument for each one's embedding. Only a guided request has a negative prompt."""
    texts = {"prompt_embeds": request.prompt, "negative_prompt_embeds": request.negative_prompt}
    tokens = (request.pipeline_args or {}).get("max_sequence_length", TEXT_TOKENS)
    return {name: Prompt(text, tokens) for name, text in texts.items() if text is not None}
