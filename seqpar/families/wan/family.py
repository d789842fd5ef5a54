"""The Wan family's part in loading. diffusers is imported only by the methods that need it."""

import dataclasses
import importlib.util
from collections.abc import Mapping, Sequence

from ...extras import require_extra
from ...logs import StageLog
from ...mesh import Mesh
from ...options.declarations import LoadOptions
from ...options.spelling import OptionError, spell
from ...planning.deployment import Deployment
from ...planning.fitting import MemoryFlags
from ...planning.policy import MemoryPolicy
from ...weights import denoiser_files
from ...weights.checkpoint import Checkpoint
from ...weights.denoiser_files import DenoiserFiles
from ...weights.files import WeightFiles
from ..base import CheckedRequest, LoadConfig, RequestChecker, Runner
from . import checkpoints, sizing
from .fusion import check_triton
from .names import KEY_NAMING
from .requests import WanRequestChecker


class WanFamily:
    modules_to_preload: tuple[str, ...] = (f"{__package__}.runner",)

    def matches(self, checkpoint: Checkpoint) -> bool:
        return checkpoints.is_wan(checkpoint)

    def check_options(self, options: LoadOptions, checkpoint: Checkpoint) -> None:
        if options.fuse_norms:
            check_triton(spell("fuse_norms"))
        if options.step_cache is not None and checkpoint.denoiser_config.get("num_layers", 40) < 2:
            raise OptionError("step_cache", "skips all blocks but the first, and this model has only one")
        if options.quantization is not None:
            require_extra("fp8")

    def denoiser_files(self, options: LoadOptions, checkpoint: Checkpoint) -> dict[str, DenoiserFiles]:
        return denoiser_files.locate(options, checkpoint)

    def request_checker(self, config: LoadConfig) -> RequestChecker:
        return WanRequestChecker(config)

    def check_weights(self, config: LoadConfig, components: Sequence[str]) -> Mapping[str, int]:
        """Returns the bytes of each expert's LoRAs. All other sizes follow from the configs."""
        checkpoint = config.checkpoint
        experts = {name: files for name, files in config.denoiser_files.items() if name in components}
        sources = {each.source for files in experts.values() for each in files.all_files}
        if checkpoints.is_built_in(checkpoint.folder) and sources <= {checkpoint.source}:
            return {}  # its files are known to be right, and checking them would import diffusers
        from ...weights.components import check_all
        from ...weights.denoisers import map_denoiser

        check_all(checkpoint, [name for name in components if name not in experts])
        return {
            name: map_denoiser(checkpoint, name, files, KEY_NAMING, WeightFiles.meta_tensors).lora_bytes
            for name, files in experts.items()
        }

    def fit(self, config: LoadConfig, requests: Sequence[CheckedRequest], sizes: Mapping[str, int]) -> LoadConfig:
        assert config.hardware is not None
        options, has_triton = config.options, importlib.util.find_spec("triton") is not None
        deployment = Deployment(
            sizing.model_sizes(config.checkpoint),
            config.hardware.cluster(config.ranks),
            *config.degrees,
            fp8=options.quantization == "fp8",
            fused=options.enable_torch_compile or (has_triton and options.fuse_norms is not False),
            step_cache=options.step_cache is not None,
            lora_bytes=0 if options.lora_merge_mode == "merge" else max(sizes.values(), default=0),
            decoder_itemsize=2 if options.vae_precision == "bf16" else 4,
            backend=config.backend,
            wire=options.wire,
        )
        workloads = [request.workload for request in requests]
        policy = MemoryPolicy.choose(deployment, MemoryFlags.of(options), workloads, config.stays_loaded)
        return dataclasses.replace(config, memory=policy)

    def load(self, config: LoadConfig, mesh: Mesh, log: StageLog, requests: Sequence[CheckedRequest]) -> Runner:
        from .runner import WanRunner

        return WanRunner(config, mesh, log, requests)
