"""The generic family's part in loading. diffusers is imported only by the methods that need it."""

import dataclasses
from collections.abc import Mapping, Sequence

from ...logs import StageLog
from ...mesh import Mesh
from ...options.declarations import LoadOptions
from ...options.spelling import OptionError, spell
from ...planning.policy import offloads_text_encoders
from ...weights.checkpoint import Checkpoint
from ...weights.denoiser_files import DenoiserFiles
from ..base import CheckedRequest, LoadConfig, RequestChecker, Runner

# An option whose name starts with one of these is not honoured.
_UNSUPPORTED = (
    *("lora", "transformer_weights", "quantization", "step_cache", "sparse"),
    *("use_fsdp", "dit_", "vae_", "pin_", "max_gpu_memory"),
)


class GenericFamily:
    modules_to_preload: tuple[str, ...] = (f"{__package__}.runner",)

    def matches(self, checkpoint: Checkpoint) -> bool:
        return True

    def check_options(self, options: LoadOptions, checkpoint: Checkpoint) -> None:
        for name, value in options.given().items():
            if name.startswith(_UNSUPPORTED) and value is not False:
                raise OptionError(name, f"is for Wan, and the model is a {checkpoint.pipeline_name}")
        if options.fuse_norms:
            raise OptionError("fuse_norms", f"is for Wan; {spell('enable_torch_compile')} fuses any model's norms")

    def denoiser_files(self, options: LoadOptions, checkpoint: Checkpoint) -> dict[str, DenoiserFiles]:
        return {}  # diffusers loads them, like any other component

    def request_checker(self, config: LoadConfig) -> RequestChecker:
        from .requests import GenericRequestChecker

        return GenericRequestChecker(config)

    def check_weights(self, config: LoadConfig, components: Sequence[str]) -> Mapping[str, int]:
        from ...weights.components import check_all

        return check_all(config.checkpoint, components)

    def fit(self, config: LoadConfig, requests: Sequence[CheckedRequest], sizes: Mapping[str, int]) -> LoadConfig:
        """Only the text encoders can be offloaded. A model that stays loaded does so even if the option is false."""
        assert config.hardware is not None
        denoisers = sum(sizes[name] for name in config.checkpoint.denoisers)
        encoders = sum(size for name, size in sizes.items() if "text_encoder" in name)
        is_tight = offloads_text_encoders(denoisers, encoders, config.hardware.gpu_bytes)
        if is_tight and (config.stays_loaded or config.options.text_encoder_cpu_offload is None):
            return dataclasses.replace(config, options=config.options.updated({"text_encoder_cpu_offload": True}))
        return config

    def load(self, config: LoadConfig, mesh: Mesh, log: StageLog, requests: Sequence[CheckedRequest]) -> Runner:
        from .runner import GenericRunner

        return GenericRunner(config, mesh, log)
