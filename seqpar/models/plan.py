"""A plan, as data: a model's token streams, where they are cut and joined, and whose keys are sharded.

Modules are named as in `named_modules()`: "" is the model itself, and `*` matches within one level.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from seqpar_kernels.errors import UsageError


@dataclass(frozen=True)
class Cut:
    """Keep only this rank's tokens of a module's output, or of its `argument`. Containers are cut item by item.

    stream: a name of your choice. A stream's first cut in a call sets its length, and later cuts must match it. Several
        names mean that the tensor holds those streams one after another.
    dim: the token dimension. Several adjacent dimensions, such as (frames, height, width), come out as (n, 1, 1).
    item: cut only this item of a tuple.
    ndim: cut only tensors with this many dimensions, for example a timestep that may or may not be per token.
    broadcast: do not cut a tensor whose size along `dim` is 1.
    prefix: the value covers only the stream's first tokens. It is a shorter tensor, or an int that counts them.
    """

    module: str
    stream: str | tuple[str, ...]
    _: KW_ONLY
    argument: str | None = None
    dim: int | tuple[int, ...] = 1
    item: int | None = None
    ndim: int | None = None
    broadcast: bool = False
    prefix: bool = False


@dataclass(frozen=True)
class Join:
    """Gather a stream from a module's output. From there on, every rank holds all of its tokens."""

    module: str
    stream: str
    _: KW_ONLY
    dim: int = 1


@dataclass(frozen=True)
class Keys:
    """An attention module whose queries and keys are the shards of these streams. Cross-attention is not listed.

    stream: None if the token count depends on the data; the ranks then exchange it at every layer.
    pair_mask: the module's mask is a key mask times its own transpose, so its diagonal is the key mask.
    """

    module: str
    stream: str | tuple[str, ...] | None
    _: KW_ONLY
    pair_mask: bool = False


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Between its cuts and its joins, a model may mix tokens only in the modules that `keys` lists.

    unless: arguments of the model with which the plan does not hold; a call that sets one is run attention-only.
    """

    cuts: Sequence[Cut]
    keys: Sequence[Keys]
    joins: Sequence[Join]
    unless: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, kind in (("cuts", Cut), ("keys", Keys), ("joins", Join)):
            entries = getattr(self, name)
            if not isinstance(entries, Sequence) or not entries or not all(isinstance(x, kind) for x in entries):
                raise UsageError(f"plan: {name} must be a list of at least one seqpar.{kind.__name__}, got {entries!r}")
        known = {stream for cut in self.cuts for stream in stream_names(cut.stream)}
        users: list[Keys | Join] = [*self.keys, *self.joins]
        for entry in users:
            if unknown := set(stream_names(entry.stream)) - known:
                raise UsageError(f"plan: {entry} uses the stream {unknown.pop()!r}, which no Cut makes")


def stream_names(stream: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Return the `stream` field of a `Cut`, `Join` or `Keys` as a tuple of names."""
    return (stream,) if isinstance(stream, str) else tuple(stream or ())
