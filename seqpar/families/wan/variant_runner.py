"""Run one of Wan's other pipelines as any pipeline is run, but with its VAE in as many bands as the plan needs."""

from typing import Any

import torch

from ...models.api import Handle
from ...planning.fitting import MemoryPlan
from ...wan.vae.parallel import WrappedVae, set_decoder_dtype
from ..base import CheckedRequest
from ..generic.runner import GenericRunner


class WanVariantRunner(GenericRunner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self._config.options.vae_precision == "bf16":
            set_decoder_dtype(self._vae, torch.bfloat16)
        self._wrapped_vae = WrappedVae(self._vae, self._mesh.groups.replica, recovers=True)
        self._wrapped_vae.attach()

    def _prepare(self, request: CheckedRequest) -> MemoryPlan | None:
        if (plan := super()._prepare(request)) is not None:
            self._wrapped_vae.set_bands(plan.encode_bands, plan.decode_bands)
        return plan

    def _parallelize(self) -> Handle:
        vars(self._pipeline)["vae"] = None  # hidden from `parallelize`, since it is already wrapped
        try:
            return super()._parallelize()
        finally:
            vars(self._pipeline)["vae"] = self._vae
