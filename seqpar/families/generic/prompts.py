"""Encode prompts on rank 0, which alone holds the text encoder, and give the embeddings to every rank's pipeline."""

import functools
import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...comm import Comm
from ...weights import components
from ...weights.loras.lists import Lora
from ...weights.loras.other_parts import OtherParts
from ..base import CheckedRequest, LoadConfig, Prompt

COMPONENTS = ("text_encoder", "tokenizer")  # which the pipeline is then built without


class _Text(NamedTuple):
    """All that an embedding depends on."""

    prompt: Prompt
    loras: tuple[Lora, ...]  # those that change the text encoder


class SharedPrompts:
    """It serves a pipeline whose `encode_prompt` returns the prompt's embedding and the negative prompt's."""

    def __init__(
        self, config: LoadConfig, world: Comm, argument_defaults: Mapping[str, Any], first: CheckedRequest
    ) -> None:
        """The encoder is loaded with the `first` request's LoRAs, on the host, until `place_encoder` is called."""
        self._config = config
        self._world = world
        self._defaults = argument_defaults
        self._encoder: nn.Module | None = None
        self._other_parts = OtherParts(config.checkpoint)
        self._loras = self._loras_of(first)
        self._is_offloaded = False
        self._embedding_of: Callable[[_Text], Tensor] = self._receive_buffer
        self.has_encoded_all = False
        if world.rank == 0:
            self._encoder = self._load_encoder()
            self._tokenizer = components.load(config.checkpoint, "tokenizer")
            self._embedding_of = functools.lru_cache(4)(self._encode)  # the negative prompt seldom changes

    def place_encoder(self, offload: bool) -> None:
        """Once the encoder has been offloaded, it stays on the host."""
        if self._encoder is not None and not self._is_offloaded:
            components.move(self._encoder, self._world.device, offload)
            self._is_offloaded = offload

    def encode_all(self, requests: Sequence[CheckedRequest]) -> None:
        """Encode the prompts of the only requests that are still to come, and free the encoder."""
        if self._encoder is not None:
            prompts = dict.fromkeys(prompt for request in requests for prompt in self._prompts_of(request))
            self._embedding_of = {prompt: self._embedding_of(prompt) for prompt in prompts}.__getitem__
            self._encoder = None
            gc.collect()
        self.has_encoded_all = True

    def give_to(self, pipeline: Any, request: CheckedRequest) -> None:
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

    def _prompts_of(self, checked: CheckedRequest) -> list[_Text]:
        """The prompt, followed by the negative prompt if the request is guided."""
        request = checked.request
        arguments = {**self._defaults, **(request.pipeline_args or {})}
        scale = arguments["guidance_scale"] if request.guidance_scale is None else request.guidance_scale
        texts = [request.prompt, request.negative_prompt] if scale > 1 else [request.prompt]
        return [_Text(Prompt(text or "", arguments["max_sequence_length"]), self._loras_of(checked)) for text in texts]

    def _loras_of(self, request: CheckedRequest) -> tuple[Lora, ...]:
        return self._other_parts.lists(self._config.loras.in_effect(request.loras)).get("text_encoder", ())

    def _load_encoder(self) -> nn.Module:
        encoder = components.load(self._config.checkpoint, "text_encoder", self._config.dtype)
        self._other_parts.attach("text_encoder", encoder, self._loras)
        return encoder

    def _encode(self, text: _Text) -> Tensor:
        if text.loras != self._loras:
            self._encoder, self._loras = None, text.loras
            gc.collect()
            self._encoder = self._load_encoder()
            components.move(self._encoder, self._world.device, self._is_offloaded)
        encode = self._config.family.encode_prompt
        assert encode is not None and self._encoder is not None
        return encode(self._encoder, self._tokenizer, text.prompt, self._world.device).cpu()

    def _receive_buffer(self, text: _Text) -> Tensor:
        """A tensor for another rank to receive the embedding in."""
        return torch.empty(1, text.prompt.tokens, self._config.checkpoint.denoiser_config.get("text_dim", 4096))
