"""Compare a model's first spread call with one card's, to catch a change that has reached only one of its copies."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..comm import generators
from ..schedulers.error_meter import relative_error
from ..torch_private import pytree
from . import arguments, hooks
from .spreading import Arguments

_ROUNDING = {4: 1e-4, 2: 1e-2}  # the relative error that other kernels explain, by the bytes of the latents' dtype
_8_BIT_ATTENTION = 0.1
_SENSITIVITY_MULTIPLE = 3
# If the error is this many times what rounding explains, the call is repeated to see whether it is deterministic.
_UNUSUAL_MULTIPLE = 5


class Comparison:
    """It is made before the spread call, since that may change its arguments and advance the GPU's generator."""

    def __init__(self, run_alone: Callable[..., Any], given: Arguments, device: torch.device) -> None:
        self._run_alone = run_alone
        self._device = device
        self._given = arguments.copied_to(given, device, device)
        self._generators = generators.of_torch(device)
        self._states = [generator.get_state() for generator in self._generators]

    def check(self, found: Any, has_8_bit_attention: bool) -> str:
        """Return a line for the node's summary, or raise if the results differ by more than rounding explains."""
        itemsize = min((x.itemsize for x in _floats(self._given["args"][:1])), default=4)
        allowed = _ROUNDING.get(itemsize, _ROUNDING[4]) + _8_BIT_ATTENTION * has_8_bit_attention
        try:
            expected = self._on_one_card(perturbed=False)
            error = _largest_error(found, expected)
            is_unusual = error > _UNUSUAL_MULTIPLE * allowed
            if is_unusual and _largest_error(self._on_one_card(perturbed=False), expected) > allowed:
                raise hooks.refusal("two equal calls differ, so it or a patch keeps state that the threads would share")
            if not error <= allowed:  # a deep or quantised model amplifies rounding, so measure by how much
                allowed += _SENSITIVITY_MULTIPLE * _largest_error(self._on_one_card(perturbed=True), expected)
        except torch.OutOfMemoryError:
            return "its first call was not compared with one card's, which ran out of memory"
        if not error <= allowed:
            differs = f"its first call differs from one card's by {error:.2g}, where rounding explains {allowed:.2g}"
            raise hooks.refusal(f"{differs}, so some node has changed it in a way that the other GPUs do not see")
        return f"its first call was within {error:.2g} of one card's"

    def _on_one_card(self, perturbed: bool) -> Any:
        """If it is `perturbed`, each of the latents moves by about its last bit."""
        given = arguments.copied_to(self._given, self._device, self._device)
        for x in _floats(given["args"][:1]) if perturbed else ():
            noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device)
            x.copy_(x.float() * (1 + max(torch.finfo(x.dtype).eps, 1e-6) * noise))
        later = [generator.get_state() for generator in self._generators]
        try:
            self._set_states(self._states)
            return self._run_alone(*given["args"], **given["kwargs"])
        finally:
            self._set_states(later)

    def _set_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states):
            generator.set_state(state)


def _floats(value: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor) and x.is_floating_point()]


def _largest_error(found: Any, expected: Any) -> float:
    """The largest relative error among the outputs, such as video and audio. A NaN that both have does not count."""
    errors = [0.0]
    for ours, theirs in zip(_floats(found), _floats(expected), strict=True):
        if not torch.equal(ours.isfinite(), theirs.isfinite()):
            return torch.inf
        ours, theirs = (x.float().nan_to_num(0, 0, 0) for x in (ours, theirs))
        errors.append(relative_error(ours, theirs).item())
    return max(errors)
