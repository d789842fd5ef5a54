"""Find and set the flow shift of a diffusers scheduler."""

from collections.abc import Mapping
from typing import Any

from ..options.declarations import Request


def shift_key(scheduler_config: Mapping[str, Any]) -> str | None:
    """The setting that holds a scheduler's flow shift, or None if it has no fixed shift."""
    if scheduler_config.get("use_dynamic_shifting") or scheduler_config.get("use_flow_sigmas") is False:
        return None
    return next((key for key in ("flow_shift", "shift") if key in scheduler_config), None)


def shifted_scheduler(stock: Any, request: Request) -> Any:
    """A new scheduler like `stock`, with the request's shift if it has one."""
    shift = {} if request.flow_shift is None else {str(shift_key(stock.config)): request.flow_shift}
    return type(stock).from_config(stock.config, **shift)
