"""Find out which gradients DeepSpeed is about to average, without importing it."""

import sys
from typing import Any

from torch import Tensor


def averaged_by_engine() -> tuple[list[Tensor], Any] | None:
    """Return the parameters that the engine whose forward pass is running averages, and the group that it uses."""
    engine = _running_engine()
    if engine is None or not engine.enable_backward_allreduce or getattr(engine, "sequence_parallel_size", 1) > 1:
        return None
    if engine.zero_optimization_stage() == 0:
        parameters = list(engine.module.parameters())
    else:  # ZeRO reduces only what its optimiser holds. Stages 1 and 2, stage 3 and bfloat16 each have a name for that.
        lists = (getattr(engine.optimizer, name, ()) for name in ("bit16_groups", "fp16_groups", "bf16_groups"))
        parameters = [p for groups in lists for group in groups for p in group]
    # The weights of a mixture's experts are averaged over other groups.
    return [p for p in parameters if getattr(p, "allreduce", True)], engine.data_parallel_group


def _running_engine() -> Any:
    """An engine leaves no mark on the submodules of its model, so it is found from the Python stack."""
    cls = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    frame: Any = sys._getframe()
    while cls is not None and frame is not None:
        if frame.f_code.co_name == "forward" and isinstance(engine := frame.f_locals.get("self"), cls):
            return engine
        frame = frame.f_back
    return None
