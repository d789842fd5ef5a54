"""The two diffusers schedulers that Wan is run with."""

from typing import Any

import diffusers
import numpy as np
from torch import Tensor


class Euler(diffusers.FlowMatchEulerDiscreteScheduler):
    """The sigmas that distilled models are trained on: 1 - i/n, shifted once. diffusers shifts the last one twice."""

    def set_timesteps(self, num_inference_steps: int, device: Any = None) -> None:
        super().set_timesteps(device=device, sigmas=1 - np.arange(num_inference_steps) / num_inference_steps)

    def step(self, model_output: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().step(model_output.float(), *args, **kwargs)  # otherwise the latents would be cast to 16 bits


def make_solver(stock: Any, kind: str | None, shift: float | None) -> Any:
    """A new scheduler of this `kind` and `shift`. Either may be None, to keep that of `stock`, the checkpoint's."""
    key = "flow_shift" if "flow_shift" in stock.config else "shift"
    chosen = shift or stock.config.get(key, 1.0)
    if kind == "euler":
        return Euler(shift=chosen)
    if kind == "unipc" and not isinstance(stock, diffusers.UniPCMultistepScheduler):
        return diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=chosen
        )
    return type(stock).from_config(stock.config, **({} if shift is None else {key: shift}))
