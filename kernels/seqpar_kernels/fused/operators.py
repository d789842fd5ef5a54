"""Register our Triton kernels as torch operators, and test each on the user's GPU before its first use."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import contract
from ..optional import require

log = logging.getLogger("seqpar")

# The largest relative L2 error that a kernel may have against plain torch operations.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_FP8_CODE_TOLERANCE = 2e-2  # a value that differs in its last bit may take the next code, which is up to 12% away

# The tags for an operator that communicates, synchronises with the host or keeps state in Python. A CUDA graph would
# replay its kernels without any of that, so `torch.compile(mode="reduce-overhead")` must run it between graphs.
OUTSIDE_CUDA_GRAPHS = (torch.Tag.cudagraph_unsafe,)

# Triton's interpreter and autotuner keep global state, so threads must launch kernels one at a time.
launch_lock = threading.RLock()

_thread = threading.local()
_generator_lock = threading.Lock()
_library = torch.library.Library("seqpar", "FRAGMENT")
_passed: set[tuple[str, Hashable]] = set()
_failed: set[str] = set()


def interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def triton_supports(x: Tensor) -> bool:
    """Return whether our Triton kernels support the device and dtype of `x`."""
    device, arch = contract.device_and_arch(x.device)
    is_recent = arch is None or arch >= 80  # a fake CUDA tensor on a machine with no GPU has no architecture
    return device == "cuda" and is_recent and (x.dtype in TOLERANCE or x.dtype == torch.int8)


def define_op(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], tags: Sequence[torch.Tag] = ()
) -> Callable[..., Any]:
    """Define an operator with no backward pass. It has far less host overhead than a `custom_op`."""
    name = _library.define(schema, tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"seqpar::{name}", fake, lib=_library)
    return getattr(torch.ops.seqpar, name).default


def passes_self_test(name: str, variant: Hashable, check: Callable[[], None]) -> bool:
    """Run `check` once for each variant of a kernel, and return whether the kernel may be used.

    One failure disables every variant of that kernel for the rest of the process.
    """
    if name not in _failed and (name, variant) not in _passed:
        # A new thread inherits none of the caller's modes, such as fake tensors, autocast or a profiler.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(check).exception()
        if error is None:
            _passed.add((name, variant))
        else:
            _disable(name, error)
    return name not in _failed


def _disable(name: str, error: BaseException) -> None:
    if isinstance(error, torch.OutOfMemoryError):  # running out of memory is not the kernel's fault
        raise error
    _failed.add(name)
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    log.warning("seqpar: the %s kernel failed its check on this device, so it will not be used (%s)", name, cause)


def assert_close(found: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    for ours, plain in zip(found, expected, strict=True):
        error = ((ours.double() - plain.double()).norm() / plain.double().norm().clamp_min(1e-30)).item()
        tolerance = _FP8_CODE_TOLERANCE if plain.dtype == torch.float8_e4m3fn else TOLERANCE[dtype]
        if not error <= (tolerance if plain.is_floating_point() else 0):
            raise ArithmeticError(f"relative error {error:.2g}")


def seeded_randn(like: Tensor, *shape: int, seed: int = 0) -> Tensor:
    """Return random values with the device and dtype of `like`, without advancing torch's global generators."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape or like.shape, generator=generator, device="cpu").to(like.device, like.dtype)


@contextlib.contextmanager
def plain_versions() -> Iterator[None]:
    """On this thread, run every fused operator as plain torch, for a check of the code that calls them."""
    _thread.is_plain = True
    try:
        yield
    finally:
        _thread.is_plain = False


@contextlib.contextmanager
def seeded_generator() -> Iterator[None]:
    """Seed torch's global CPU generator inside the block, for a check that builds a model, and then restore it."""
    with _generator_lock, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        yield


@dataclass(frozen=True)
class KernelWithFallback:
    """Calls a Triton kernel where that works, and the torch function `plain` elsewhere.

    The kernel is the function named `plain.__name__` in `triton_ops.<module>`. For its self-test, `make_test_args`
    makes small arguments like the real ones. Both must return the same values and write the same values in place.
    """

    module: str
    plain: Callable[..., Any]
    make_test_args: Callable[..., tuple[Any, ...]]

    def __call__(self, *args: Any) -> Any:
        tensors, name = _tensors(args), self.plain.__name__
        first = tensors[0]
        if first.numel() and (first.is_cuda or interpreted()) and not getattr(_thread, "is_plain", False):
            switches = (x for x in args if isinstance(x, bool))
            variant = first.device, first.shape[-1], *(x.dtype for x in tensors), *switches
            with launch_lock:
                if passes_self_test(name, variant, lambda: self._check(args)):
                    try:
                        return self._kernel(*args)
                    # The real sizes may need a compilation that the self-test did not.
                    except Exception as error:
                        _disable(name, error)
        return self.plain(*args)

    def _kernel(self, *args: Any) -> Any:
        return getattr(require(f"seqpar_kernels.triton_ops.{self.module}"), self.plain.__name__)(*args)

    @torch.no_grad()
    def _check(self, args: tuple[Any, ...]) -> None:
        floats = (x.dtype for x in _tensors(args) if x.dtype in TOLERANCE)
        dtype = max(floats, key=TOLERANCE.__getitem__, default=torch.float32)
        ours, theirs = self.make_test_args(*args), self.make_test_args(*args)
        assert_close(_tensors((self._kernel(*ours), ours)), _tensors((self.plain(*theirs), theirs)), dtype)


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [x for value in values for x in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []
