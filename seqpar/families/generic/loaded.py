"""One rank's components of a model: loading them, and putting each where a request's memory plan says."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...comm import Comm
from ...logs import StageLog
from ...mesh import Mesh
from ...planning.fitting import MemoryPlan
from ...weights import components, libraries
from ...weights.denoisers import Denoisers
from ...weights.loras.lists import LoraLists
from ...weights.loras.other_parts import OtherParts
from ..base import BandedVae, LoadConfig
from ..step_cache import StepCache
from . import prompts
from .calling import intercept


class LoadedComponents:
    """A model's components on one rank. They are kept when the pipeline is rebuilt as another class."""

    def __init__(self, config: LoadConfig, mesh: Mesh, ranks: Comm) -> None:
        self._config = config
        self._mesh = mesh
        self._ranks = ranks
        self._others: dict[str, Any] = {}  # by name: all but the denoisers
        self._encoders: list[nn.Module] = []  # those not yet streamed; each waits on the host for a memory plan
        self._other_parts = OtherParts(config.checkpoint)
        self._other_loras: LoraLists = {}  # of the text encoders and the connectors
        self._offloads_vae = False
        self._loads_vae_late = config.family.decodes_latents  # such a pipeline only ever calls the VAE's `encode`
        self.denoisers: Denoisers | None = None
        self.step_cache: StepCache | None = None
        self.banded_vae: BandedVae | None = None

    def load_denoisers(self, log: StageLog) -> None:
        config, options = self._config, self._config.options
        self.denoisers = Denoisers(
            config.checkpoint,
            options,
            config.loras,
            config.placement,
            self._mesh.device,
            config.dtype,
            log,
            self._ranks,
        )
        if options.step_cache is not None:
            self.step_cache = StepCache(self.denoisers.models.values(), options.step_cache)
        if options.enable_torch_compile:
            self.denoisers.compile()

    def get(self, name: str) -> Any:
        """The component that a pipeline is given under this name. It is loaded at first use."""
        if self.denoisers is not None and name in self.denoisers.models:
            return self.denoisers.models[name]
        if self._config.family.encode_prompt is not None and name in prompts.COMPONENTS:
            return None
        if name not in self._others:
            self._others[name] = self._load(name)
        return self._others[name]

    def set_other_loras(self, own: LoraLists | None) -> bool:
        """Take a request's LoRAs for the text encoders. It is true if one must be loaded again, for a new pipeline."""
        before, self._other_loras = self._other_loras, self._other_parts.lists(self._config.loras.in_effect(own))
        outdated = [name for name in self._others if before.get(name) != self._other_loras.get(name)]
        for name in outdated:
            model = self._others.pop(name)
            self._encoders = [encoder for encoder in self._encoders if encoder is not model]
        return bool(outdated)

    def make_room(self, plan: MemoryPlan) -> None:
        """Move to the host whatever the plan offloads. The denoisers are placed after this."""
        self._offloads_vae = plan.offload_vae
        if plan.offload_vae or not self._loads_vae_late:
            self._move_vae(to_host=plan.offload_vae)
        if self.banded_vae is not None:
            self.banded_vae.set_bands(plan.encode_bands, plan.decode_bands)
        while self._encoders and plan.offload_text_encoder:
            components.stream_blocks(self._encoders.pop(), self._mesh.device)

    def place_encoders(self) -> None:
        for encoder in self._encoders:
            encoder.to(self._mesh.device)

    def fetch_vae(self) -> None:
        self._move_vae(to_host=False)

    def free_gathered_blocks(self) -> None:
        if self.denoisers is not None:
            self.denoisers.free_gathered_blocks()

    def _load(self, name: str) -> Any:
        config, checkpoint = self._config, self._config.checkpoint
        component = components.load(checkpoint, name, config.family.dtype_of(name, config.dtype))
        self._other_parts.attach(name, component, self._other_loras.get(name, ()))
        if checkpoint.has_weights(name) and components.is_from_transformers(checkpoint, name):
            self._encoders.append(component)
        elif checkpoint.has_weights(name) and not (name == "vae" and self._loads_vae_late):
            component.to(self._mesh.device)
        if name == "vae" and config.family.wrap_vae is not None:
            self.banded_vae = config.family.wrap_vae(component, config.options, self._mesh.groups.replica)
        if name == "vae" and config.memory is not None:
            libraries.reporting_device(component, self._mesh.device)
            for method in ("encode", "decode"):
                intercept(component, method, self._run_vae)
        return component

    def _run_vae(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Free the denoisers' gathered blocks and run the VAE on the GPU. An offloaded VAE then goes to the host."""
        self.free_gathered_blocks()
        self._move_vae(to_host=False)
        try:
            return method(*args, **kwargs)
        finally:
            self._move_vae(self._offloads_vae)

    def _move_vae(self, to_host: bool) -> None:
        """Its buffers stay, because pipelines read the latents' statistics from them."""
        if "vae" not in self._others:
            return
        device = torch.device("cpu") if to_host else self._mesh.device
        for parameter in self._others["vae"].parameters():
            parameter.data = parameter.to(device)
