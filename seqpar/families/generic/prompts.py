"""Encode prompts on rank 0, which alone holds the text encoder, and give the embeddings to every rank's pipeline."""

import functools
import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...comm import Comm
from ...options.declarations import Request
from ...weights import components
from ..base import LoadConfig, Prompt

COMPONENTS = ("text_encoder", "tokenizer")  # which the pipeline is then built without


class SharedPrompts:
    """It serves a pipeline whose `encode_prompt` returns the prompt's embedding and the negative prompt's."""

    def __init__(self, config: LoadConfig, world: Comm, argument_defaults: Mapping[str, Any]) -> None:
        """The text encoder is loaded on the host, until `place_encoder` is called."""
        self._config = config
        self._world = world
        self._defaults = argument_defaults
        self._encoder: nn.Module | None = None
        self._is_offloaded = False
        self._embedding_of: Callable[[Prompt], Tensor] = self._receive_buffer
        self.has_encoded_all = False
        if world.rank == 0:
            self._encoder = components.load(config.checkpoint, "text_encoder", config.dtype)
            self._tokenizer = components.load(config.checkpoint, "tokenizer")
            self._embedding_of = functools.lru_cache(4)(self._encode)  # the negative prompt seldom changes

    def place_encoder(self, offload: bool) -> None:
        """Once the encoder has been offloaded, it stays on the host."""
        if self._encoder is not None and not self._is_offloaded:
            components.move(self._encoder, self._world.device, offload)
            self._is_offloaded = offload

    def encode_all(self, requests: Sequence[Request]) -> None:
        """Encode the prompts of the only requests that are still to come, and free the encoder."""
        if self._encoder is not None:
            prompts = dict.fromkeys(prompt for request in requests for prompt in self._prompts_of(request))
            self._embedding_of = {prompt: self._embedding_of(prompt) for prompt in prompts}.__getitem__
            self._encoder = None
            gc.collect()
        self.has_encoded_all = True

    def give_to(self, pipeline: Any, request: Request) -> None:
        """Make the pipeline's `encode_prompt` return this request's embeddings, on every rank."""
        device, dtype = self._world.device, self._config.dtype
        on_rank_0 = (self._embedding_of(prompt).to(device, dtype) for prompt in self._prompts_of(request))
        embeddings = [self._world.broadcast(embedding) for embedding in on_rank_0]

        def encode_prompt(
            num_videos_per_prompt: int = 1, negative_prompt_embeds: Tensor | None = None, **_: object
        ) -> tuple[Tensor, Tensor | None]:
            positive, *negative = (embedding.repeat(num_videos_per_prompt, 1, 1) for embedding in embeddings)
            embeddings.clear()  # so that the GPU holds them once, and only during the call
            if negative and negative_prompt_embeds is None:
                return positive, negative[0]
            return positive, negative_prompt_embeds

        vars(pipeline)["encode_prompt"] = encode_prompt

    def _prompts_of(self, request: Request) -> list[Prompt]:
        """The prompt, followed by the negative prompt if the request is guided."""
        arguments = {**self._defaults, **(request.pipeline_args or {})}
        scale = arguments["guidance_scale"] if request.guidance_scale is None else request.guidance_scale
        texts = [request.prompt, request.negative_prompt] if scale > 1 else [request.prompt]
        return [Prompt(text or "", arguments["max_sequence_length"]) for text in texts]

    def _encode(self, prompt: Prompt) -> Tensor:
        encode = self._config.family.encode_prompt
        assert encode is not None and self._encoder is not None
        return encode(self._encoder, self._tokenizer, prompt, self._world.device).cpu()

    def _receive_buffer(self, prompt: Prompt) -> Tensor:
        """A tensor for another rank to receive the embedding in."""
        return torch.empty(1, prompt.tokens, self._config.checkpoint.denoiser_config.get("text_dim", 4096))
