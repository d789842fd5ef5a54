"""Run code on weights that have no data, and count the memory and the arithmetic that it would take.

Small tensors that do not depend on a weight, such as masks, positions and timesteps, are computed for real, because
pipelines branch on their values. Every other tensor is fake: it has a shape and a dtype only.
"""

import contextlib
import math
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...torch_private import FakeTensor, FakeTensorMode, TorchDispatchMode, pytree

_MAX_REAL_ELEMENTS = 2**22


class FakeRun(TorchDispatchMode):  # type: ignore[misc,valid-type]
    """`live_bytes` counts the tensors that were made under `active`, and `peak_bytes` is its greatest value so far."""

    def __init__(self) -> None:
        super().__init__()
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._storages: set[int] = set()
        self.live_bytes = self.peak_bytes = 0
        self.flop = self.attention_flop = 0.0
        self.moved_bytes = 0.0  # read and written by the operators that have no arithmetic counted
        self.largest_attention = 0, 0, 0  # tokens, heads, head size
        self.read_fake_values = False  # whether code has asked for a fake tensor's values, and got zeros
        self.real_error: BaseException | None = None  # the last error that also occurred on real tensors

    def make_fake(self, model: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
        """Replace the model's parameters, which are on the meta device. `dtypes` has each one's dtype by its name."""
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            path, _, leaf = name.rpartition(".")
            with self._fake_mode:
                fake = nn.Parameter(torch.empty(parameter.shape, dtype=dtypes[name], device="cpu"), requires_grad=False)
            model.get_submodule(path)._parameters[leaf] = fake

    def like(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """A new fake tensor. Call it under `active`."""
        with self._fake_mode:
            return torch.empty(shape, dtype=dtype, device="cpu")

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self.peak_bytes = self.live_bytes
        self.flop = self.attention_flop = self.moved_bytes = 0
        self.largest_attention = 0, 0, 0
        self.read_fake_values = False
        self.real_error = None
        # Under a dispatch mode, torch.compile would mark each function that it meets as one never to compile.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), _StandIns(), self:
            yield

    def may_have_caused(self, error: BaseException) -> bool:
        """Whether an error that was raised under `active` might not have occurred with the real weights."""
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        module = frame.f_globals.get("__name__", "")
        is_from_torch = module.partition(".")[0] == "torch" or module == __name__  # torch's C++ is called from here
        return self.read_fake_values or (is_from_torch and error is not self.real_error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":
            return func(*args, **kwargs or {})
        inputs = _tensors((args, kwargs))
        result = self._run(func, args, kwargs or {}, has_fakes=any(isinstance(x, FakeTensor) for x in inputs))
        name = func.__name__.partition(".")[0]
        if not (self._count_flop(name, args, result) or func.is_view or "empty" in name or name == "_unsafe_view"):
            self.moved_bytes += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in inputs + _tensors(result))
        given = {id(x.untyped_storage()) for x in inputs}
        for storage in (x.untyped_storage() for x in _tensors(result)):
            if id(storage) not in given and id(storage) not in self._storages:
                self._storages.add(id(storage))
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes()).atexit = False
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any, has_fakes: bool) -> Any:
        writes_to_real = func._schema.is_mutable and args and not isinstance(args[0], FakeTensor)
        if writes_to_real and has_fakes:
            return args[0]  # it keeps its old values
        if writes_to_real or (func.is_view and not has_fakes):
            return func(*args, **kwargs)
        if func is torch.ops.aten.index.Tensor:
            args = args[0], [part for index in args[1] for part in _as_integers(index)]
        try:
            with self._fake_mode:
                result = func(*args, **kwargs)
            if has_fakes or any(x.numel() > _MAX_REAL_ELEMENTS for x in _tensors(result)):
                return result
        except Exception:  # its result depends on values, or the shapes do not fit; real tensors will tell which
            pass
        args, kwargs = pytree.tree_map_only(FakeTensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), (args, kwargs))
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.real_error = error
            raise
        self.read_fake_values |= has_fakes
        return result

    def _count_flop(self, name: str, args: Any, result: Any) -> bool:
        """Returns whether the operator is a matmul, a convolution or an attention."""
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            self.flop += 2 * result.numel() * args[-1].shape[-2]
        elif name == "convolution":
            self.flop += 2 * result.numel() * math.prod(args[1].shape[1:])
        elif name.startswith("_scaled_dot_product"):
            _, heads, queries, head_dim = args[0].shape
            keys = args[1].shape[2]
            self.attention_flop += 4 * args[0].numel() * keys
            self.largest_attention = max(self.largest_attention, (min(queries, keys), heads, head_dim))
        else:
            return False
        return True

    def _free(self, key: int, size: int) -> None:
        self._storages.discard(key)
        self.live_bytes -= size


class _StandIns(TorchFunctionMode):
    """Takes the place of the functions that cannot run on fake tensors, or under a dispatch mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__) and isinstance(args[0], FakeTensor):
            return np.zeros(tuple(args[0].shape), np.float32)
        if func is Tensor.__setitem__ and isinstance(args[0], FakeTensor) and isinstance(args[2], int | float):
            return None  # it would change nothing, and HunyuanVideo 1.5's VAE does it once for each token
        if getattr(func, "__name__", None) == "flex_attention":  # the operator, which also returns two rows of scores
            out = nn.functional.scaled_dot_product_attention(args[0], args[1], args[2], enable_gqa=True)
            return out, out[..., 0].float(), out[..., 0].float()
        return func(*args, **kwargs or {})


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def _as_integers(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """A real boolean mask as integer indices, from which the shape of a fake result follows."""
    is_real_mask = index is not None and index.dtype == torch.bool and not isinstance(index, FakeTensor)
    return tuple(index.nonzero().unbind(1)) if index is not None and is_real_mask else (index,)
