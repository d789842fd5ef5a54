"""A set of options as a frozen dataclass, each field of which is declared with its type, its range and its help."""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from seqpar_kernels.errors import UsageError

from .option import Option

S = TypeVar("S", bound="OptionSet")


def option(help: str, group: str = "", default: Any = None, **details: Any) -> Any:
    """Declare a field of an `OptionSet`. `details` are further fields of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(help, group, **details)})


@dataclass(frozen=True)
class OptionSet:
    """The base of a dataclass whose fields are options."""

    @classmethod
    @functools.cache
    def options(cls) -> dict[str, Option]:
        hints = typing.get_type_hints(cls, include_extras=True)
        return {field.name: _complete(field, hints[field.name]) for field in dataclasses.fields(cls)}

    def updated(self: S, values: Mapping[str, Any]) -> S:
        """A copy with `values`, each checked for its name, its type and its range. A value of None changes nothing.

        The entries of a mapping are added to those that it already has.
        """
        options = self.options()
        if unknown := [name for name in values if name not in options]:
            raise UsageError(f"{unknown[0]!r} is not an option here; the options are {', '.join(options)}")
        given = {name: options[name].validate(value) for name, value in values.items() if value is not None}
        merged = {name: (getattr(self, name) or {}) | x for name, x in given.items() if options[name].is_mapping}
        return dataclasses.replace(self, **given | merged)

    def given(self) -> dict[str, Any]:
        """The options whose values differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != self.options()[name].default}


def _complete(field: "dataclasses.Field[Any]", annotation: Any) -> Option:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):  # with None
        annotation = typing.get_args(annotation)[0]
    repeatable = typing.get_origin(annotation) is tuple
    kind = typing.get_args(annotation)[0] if repeatable else annotation
    declared = field.metadata["option"]
    return dataclasses.replace(declared, name=field.name, default=field.default, kind=kind, repeatable=repeatable)
