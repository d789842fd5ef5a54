"""Choose the backend for a call, explain that choice, and register further backends."""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from . import contract
from .backend import Backend, Capabilities, Kernels
from .backends import BUILT_IN
from .contract import AttentionInputs, AttentionOptions, Case, Grads, Part, Pattern
from .errors import UsageError
from .local import LocalKernel

log = logging.getLogger("seqpar")

_registered: dict[str, Backend] = {}


def backends() -> dict[str, Backend]:
    """Return every backend, in the order in which `auto` tries them."""
    return _registered | BUILT_IN


def register_backend(
    name: str,
    forward: Callable[..., Part],
    *,
    backward: Callable[..., Grads] | None = None,
    capabilities: Capabilities | None = None,
    lossy: bool = True,
) -> None:
    """Add a backend, or replace one that was added before.

    `forward(q, k, v, *, scale, causal, key_mask)` returns `(out, lse)`, and
    `backward(dout, q, k, v, out, lse, *, scale, causal, key_mask)` returns `(dq, dk, dv)`.
    A lossy backend runs only when named; `auto` tries one with `lossy=False` before the built-in ones.
    """
    if not isinstance(name, str) or not name or name == "auto" or name in BUILT_IN:
        raise UsageError(f"name must be a string other than 'auto' and the built-in backends, got {name!r}")
    if not callable(forward) or not (backward is None or callable(backward)):
        raise UsageError("forward and backward must be functions")
    kernels = Kernels(forward, backward)
    _registered[name] = Backend(
        name, capabilities or Capabilities(), lambda: kernels, backward is not None, lossy=lossy
    )


def resolve_backend(backend: str) -> str:
    """Validate a backend's name and return it. If it is "auto" and SEQPAR_BACKEND is set, return that instead."""
    source = "backend"
    if backend == "auto":
        source, backend = "backend (from SEQPAR_BACKEND)", os.environ.get("SEQPAR_BACKEND") or "auto"
    if backend != "auto" and not (isinstance(backend, str) and (backend in BUILT_IN or backend in _registered)):
        raise UsageError(f"unknown {source} {backend!r}; choose from auto, {', '.join(backends())}")
    return backend


def _candidates(name: str, case: Case, self_test: bool = True) -> Iterator[tuple[Backend, Kernels | str]]:
    """Yield each candidate backend with its kernels, or with the reason why it cannot be used.

    This is lazy, so the libraries of backends after the chosen one are never imported.
    """
    for backend in backends().values() if name == "auto" else [backends()[name]]:
        outcome: Kernels | str | None = backend.refusal(case)
        if outcome is None and name == "auto":
            outcome = backend.auto_skip_reason(case)
        elif outcome is None and name != "reference":  # that one is for checking results, at any cost
            outcome = backend.tiles_refusal(case)
        if outcome is None:
            try:
                outcome = backend.load()
            except ImportError as error:
                outcome = str(error)
        is_checked = self_test and (name == "auto" or backend.lossy)
        if isinstance(outcome, Kernels) and is_checked and not backend.self_test(outcome, case):
            outcome = "it failed its check on this GPU"
        yield backend, outcome


def kernel_for(
    inputs: AttentionInputs, options: AttentionOptions, beside_transfers: bool = False, cuts_tiles: bool = False
) -> LocalKernel:
    return choose(options.backend, contract.case_of(inputs, options, cuts_tiles), options.scale, beside_transfers)


def backend_for_tiles(backend: str, case: Case) -> str:
    """Return the backend for the sparse calls of a model whose dense calls run on `backend`.

    That is the same backend, unless it takes no tiles here. It is then the fastest that does, and lossy only if
    `backend` is too.
    """
    name = resolve_backend(backend)
    if name == "auto":
        return name
    dense = backends()[name]
    takes_tiles = dense.refusal(case) is None and dense.tiles_refusal(case) is None
    if takes_tiles or dense.refusal(case._replace(pattern=None)) is not None:  # the caller then gets the refusal
        return name
    is_int8_faster = not 90 <= (case.arch or 90) < 120
    names = ("triton_int8", "auto") if dense.lossy and is_int8_faster else ("auto",)
    candidates = (candidate for each in names for candidate in _candidates(each, case))
    found = next(candidate for candidate, outcome in candidates if isinstance(outcome, Kernels))
    return name if found.last_resort else found.name


def choose(backend: str, case: Case, scale: float, beside_transfers: bool = False) -> LocalKernel:
    """Return the first backend that can run `case`. `beside_transfers` says that NCCL will run at the same time."""
    for candidate, outcome in _candidates(name := resolve_backend(backend), case):
        if isinstance(outcome, Kernels):
            if name == "auto" and candidate.name == "reference" and case.device == "cuda":
                _log_reference_fallback(case.dtype, BUILT_IN["sdpa"].refusal(case))
            kernels = (beside_transfers and outcome.beside_transfers) or outcome
            edge_kernel = functools.partial(_edge_kernel, case, scale, warn=candidate.name != "reference")
            return LocalKernel(candidate.name, candidate.capabilities, kernels, case, scale, edge_kernel)
    raise _cannot_serve(candidate, outcome)


def check_can_serve(name: str, case: Case) -> None:
    """Raise unless the named backend supports `case`. No kernel runs, so this creates no CUDA context."""
    backend, outcome = next(_candidates(name, case, self_test=False))
    if isinstance(outcome, str):
        raise _cannot_serve(backend, outcome)


def _cannot_serve(backend: Backend, reason: object) -> UsageError:
    return UsageError(f"backend {backend.name!r} cannot serve this call: {reason}. Use backend='auto'")


@functools.cache  # the cache makes it log once for each dtype and reason
def _log_reference_fallback(dtype: torch.dtype, reason: str | None) -> None:
    log.warning(
        "seqpar: no fused attention kernel serves this call in %s on this GPU, so the slow `reference` backend runs "
        "(sdpa: %s). seqpar_kernels.explain(q, k, v) gives every backend's reason",
        dtype,
        reason,
    )


@functools.lru_cache(maxsize=16)
def _edge_kernel(case: Case, scale: float, warn: bool) -> LocalKernel:
    """Return the kernel for the masked edges of a pattern. With `warn`, falling back to `reference` is logged."""
    reason = BUILT_IN["sdpa"].refusal(case)
    if reason and warn and case.device == "cuda":
        _log_reference_fallback(case.dtype, reason)
    return choose("reference" if reason else "sdpa", case._replace(pattern=None), scale)


@dataclass(frozen=True)
class Explanation:
    """The result of `explain`: which backend would run, and why the ones before it would not."""

    backend: str | None  # None if the named backend cannot run the call
    skipped: dict[str, str]  # the backends tried before it, each with the reason

    def __str__(self) -> str:
        lines = [f"backend: {self.backend or 'none'}"]
        return "\n".join(lines + [f"  not {name}: {reason}" for name, reason in self.skipped.items()])


def explain_case(backend: str, case: Case) -> Explanation:
    skipped = {}
    for candidate, outcome in _candidates(resolve_backend(backend), case):
        if isinstance(outcome, str):
            skipped[candidate.name] = outcome
        else:
            return Explanation(candidate.name, skipped)
    return Explanation(None, skipped)


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    key_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
    pattern: Pattern | None = None,
) -> Explanation:
    """Report which backend `attention` would run for these arguments, and why it skips others. Print the result."""
    call = contract.validate_call(AttentionInputs(q, k, v, key_mask, sinks), scale, causal, backend, pattern=pattern)
    return explain_case(backend, contract.case_of(*call))
