"""Broadcast nested Python values. The structure travels as JSON and tensors as bytes, so nothing is unpickled."""

import base64
import dataclasses
import functools
import json
import sys
from collections import UserDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

from ..torch_private.selective import hidden_from_policy
from .agreement import RankReport, require_agreement
from .base import Comm

_CALL = "mesh.broadcast"
_SCALARS = (type(None), bool, int, float, str)


@hidden_from_policy
def broadcast_value(comm: Comm, value: Any) -> Any:
    """Return the first rank's `value` on every rank. If it cannot be sent, every rank raises `UsageError`."""
    if comm.size == 1:
        return value
    tensors: list[Tensor] = []
    text = bytearray()

    def describe() -> RankReport:
        if comm.rank == 0:
            text.extend(json.dumps(_encode(value, tensors, "value")).encode())
        return {}, [len(text)]

    (length,), *_ = require_agreement(comm, _CALL, describe)
    sent = torch.frombuffer(text or bytearray(length), dtype=torch.uint8)
    structure = json.loads(comm.broadcast(sent.to(comm.device)).cpu().numpy().tobytes())

    def rebuild() -> RankReport:
        nonlocal value
        if comm.rank > 0:
            value = _Decoder(comm.device, tensors, value).decode(structure)
        return {}, ()

    require_agreement(comm, _CALL, rebuild)
    with torch.no_grad():
        for x in tensors:
            if x.numel():
                arrived = comm.broadcast(x.resolve_conj().to(comm.device))
                if comm.rank > 0:
                    x.copy_(arrived)
    return value


def _encode(value: Any, tensors: list[Tensor], path: str) -> Any:
    """Return `value` as JSON data, in which anything but a scalar is a list that starts with its kind.

    Its tensors are added to `tensors`. `path` names the value for an error.
    """
    import numpy as np

    def each(items: Any, step: str) -> list[Any]:
        return [[_encode(key, tensors, path), _encode(x, tensors, path + step.format(key))] for key, x in items]

    if type(value) in _SCALARS:
        return value
    if type(value) in (Tensor, torch.nn.Parameter) and _is_dense(value):
        tensors.append(value)
        strides = torch.empty_like(value, device="meta").stride()
        return ["tensor", value.shape, strides, str(value.dtype), value.is_cpu, value.requires_grad]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        kind = "array" if isinstance(value, np.ndarray) else "number"
        return [kind, value.shape, value.dtype.str, _as_text(value.tobytes())]
    if type(value) is bytes:
        return ["bytes", _as_text(value)]
    if isinstance(value, Path):
        return ["path", str(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type | dict):
        fields = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        return ["dataclass", _class_name(type(value)), each(fields, ".{}")]
    if isinstance(value, dict | UserDict):
        return ["mapping", _class_name(type(value)), each(value.items(), "[{!r}]")]
    if isinstance(value, list | tuple | set | frozenset):
        items = [_encode(x, tensors, f"{path}[{index}]") for index, x in enumerate(value)]
        return ["sequence", _class_name(type(value)), items]
    raise UsageError(
        f"{_CALL} sends dense tensors, arrays, numbers, strings, and containers and dataclasses of those, "
        f"but {path} is a {type(value).__name__}"
    )


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_meta or x.is_nested or x.is_quantized)


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


class _Decoder:
    """Rebuilds what `_encode` described. The tensors are left empty, and are added to `tensors` to be filled."""

    def __init__(self, device: torch.device, tensors: list[Tensor], own_value: Any) -> None:
        self._device, self._tensors, self._own_class = device, tensors, type(own_value)

    def decode(self, data: Any) -> Any:
        import numpy as np

        match data:
            case ["tensor", shape, strides, dtype, on_cpu, requires_grad]:
                dtype, device = getattr(torch, dtype.removeprefix("torch.")), "cpu" if on_cpu else self._device
                x = torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=requires_grad)
                self._tensors.append(x)
                return x
            case ["array" | "number" as kind, shape, dtype, text]:
                array = np.ndarray(shape, dtype, bytearray(base64.b64decode(text)))
                return array if kind == "array" else array[()]
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["path", text]:
                return Path(text)
            case [kind, name, items]:
                return self._container(kind, self._find_class(name), items)
        return data

    def _container(self, kind: str, cls: type, items: list[Any]) -> Any:
        if kind == "sequence" and issubclass(cls, list | tuple | set | frozenset):
            values = [self.decode(x) for x in items]
            return self._construct(cls, *values) if hasattr(cls, "_fields") else self._construct(cls, values)
        pairs = {self.decode(key): self.decode(x) for key, x in items}
        if kind == "mapping" and issubclass(cls, dict | UserDict):
            if dataclasses.is_dataclass(cls):  # as diffusers' and transformers' outputs are
                return self._construct(cls, **pairs)
            mapping = self._construct(cls)
            mapping.update(pairs)
            return mapping
        if not dataclasses.is_dataclass(cls):
            raise UsageError(f"{_CALL}: {cls.__name__} is not the same kind of class on every rank")
        instance: Any = object.__new__(cls)
        for name, x in pairs.items():
            object.__setattr__(instance, name, x)  # it may be frozen
        return instance

    @staticmethod
    def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return cls(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"{_CALL} cannot rebuild a {cls.__name__} from its items: {error}") from None

    def _find_class(self, name: str) -> type:
        """Look a class up among those that this process already has. Nothing is imported."""
        if name == _class_name(self._own_class):
            return self._own_class
        module, _, path = name.partition(":")
        found = functools.reduce(lambda x, step: getattr(x, step, None), path.split("."), sys.modules.get(module))
        if not isinstance(found, type):
            raise UsageError(f"{_CALL} cannot find the class {path}: define it at the top level of a module")
        return found
