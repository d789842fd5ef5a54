"""Checksums of a call's input tensors, which avoid reading a large one again while it is known to be the same."""

from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ... import torch_private
from .. import fingerprint

_ALWAYS_READ = 2**16  # a tensor of up to this many values is read in full in every call
_SAMPLED = 2**10


class _Known(NamedTuple):
    state: tuple[object, ...]
    checksum: int


_known = WeakIdKeyDictionary()  # shared by all models, since two experts may use one cache


def _state(x: Tensor) -> tuple[object, ...]:
    return torch_private.version(x), x.data_ptr(), x.shape, x.stride()


class InputChecksums:
    """One call's input tensors. Equal `digest`s on two ranks mean equal tensors, but unequal ones prove nothing."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        # An inference tensor has no version counter, so nothing would show that it has changed.
        self._large = [(at, x) for at, x in enumerate(tensors) if x.numel() > _ALWAYS_READ and not x.is_inference()]
        self._states = [_state(x) for _, x in self._large]
        self._read({at: _known[x].checksum for at, x in self._large if x in _known and _known[x].state == _state(x)})

    def _read(self, known: dict[int, int]) -> None:
        # A write through `.data` or NumPy escapes the version counter, so a sample is read in any case.
        parts = [fingerprint.sample(x, _SAMPLED) if at in known else x for at, x in enumerate(self._tensors)]
        found = fingerprint.checksums(parts)
        self._checksums = [known.get(at, checksum) for at, checksum in enumerate(found)]
        self.digest = hash((*found, *self._checksums))

    def restart(self) -> None:
        """Read everything anew. This makes the digests equal again if only some ranks had to read a tensor."""
        self._read({})

    def remember(self) -> None:
        """Call this after the model's call, which made the same writes on every rank."""
        for (at, x), before in zip(self._large, self._states):
            # What a call writes follows from its inputs, so their digest stands for the new values.
            written = _state(x) != before
            _known[x] = _Known(_state(x), hash((self.digest, at)) if written else self._checksums[at])
