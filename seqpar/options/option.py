"""One option, and the check of a value for it. pydantic is imported only when a value is checked."""

import contextlib
import functools
import html
import json
import numbers
import os
import re
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from seqpar_kernels.errors import UsageError

from .spelling import OptionError

ImageInput = Annotated[Any, "image"]
"""The type of an option that takes a path, a URL or a Pillow image. It avoids importing Pillow."""

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True)
class Option:
    help: str
    group: str  # the heading that it has in `--help`, which decides nothing else
    limits: tuple[float, float] | None = None  # the least and the greatest value
    http: Literal["any", "video"] | None = None  # the requests in which a client of the server may set it
    metavar: str | None = None
    stored: bool = False  # it decides the result, so it is among the settings that a result stores
    lossy: bool = False  # it changes the result, and the log says so
    for_any_model: bool = False  # a request may set it whatever arguments the pipeline has
    server_default: bool = False  # `seqpar serve` has a flag for it, which sets the default of every request
    gpu_only: bool = False  # it has no effect on CPU
    is_path: bool = False  # it names a file or a folder, which may differ between the machines of one job
    # The rest is read from the dataclass's field.
    name: str = ""
    default: Any = None
    kind: Any = str  # the type of one value: bool, int, float, str, a dict, a Literal or ImageInput
    repeatable: bool = False

    @property
    def choices(self) -> tuple[Any, ...]:
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    @property
    def is_mapping(self) -> bool:
        return typing.get_origin(self.kind) is dict

    def validate(self, value: Any) -> Any:
        """`value` as this option's type, or an `OptionError`. It is strict: "5" is not converted to 5."""
        if self.repeatable:
            return tuple(map(self._validate_one, value if isinstance(value, list | tuple) else [value]))
        return self._validate_arguments(value) if self.is_mapping else self._validate_one(value)

    def parse(self, value: Any) -> Any:
        """As `validate`, but text may stand for any other value, as JSON, since an HTML form holds only text."""
        kind = type(self.choices[0]) if self.choices else typing.get_origin(self.kind) or self.kind
        if isinstance(value, str) and kind in (bool, int, float, dict):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        return self.validate(value)

    def _validate_arguments(self, value: Any) -> dict[str, Any]:
        if not (isinstance(value, Mapping) and all(isinstance(name, str) for name in value)):
            raise OptionError(self.name, f"must map the names of arguments to their values, got {value!r:.80}")
        return {name: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in value.items()}

    def _validate_one(self, value: Any) -> Any:
        import pydantic

        try:
            value = self._adapter.validate_python(_as_builtin(value, self.kind), strict=True)
        except pydantic.ValidationError as error:
            if self.limits is not None and "_than_equal" in error.errors()[0]["type"]:
                expected = "from {} to {}".format(*self.limits)
            else:
                choices = (str(choice).lower() for choice in self.choices)
                expected = " or ".join(choices) or _KINDS.get(self.kind, "a path, a URL or a Pillow image")
            raise OptionError(self.name, f"must be {expected}, got {value!r:.80}") from None
        if isinstance(value, str) and "\0" in value:
            raise OptionError(self.name, "holds a NUL character")
        if self.name in ("prompt", "negative_prompt"):
            _check_prompt(self.name, value)
        return value

    @functools.cached_property
    def _adapter(self) -> Any:
        import pydantic
        from PIL.Image import Image

        instance_of: Any = pydantic.InstanceOf
        # pydantic's own `str` refuses the surrogates by which Python reads a file name that is not UTF-8.
        kind = {str: instance_of[str], ImageInput: instance_of[str] | instance_of[Image]}.get(self.kind, self.kind)
        least, greatest = self.limits or (None, None)
        annotated: Any = Annotated[kind, pydantic.Field(ge=least, le=greatest)]
        return pydantic.TypeAdapter(annotated)


def without_repeated_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The pairs of a file's mapping, as a dict. JSON and YAML themselves would keep a key's last value in silence."""
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise UsageError(f"{name!r:.80} is given twice")
        values[name] = value
    return values


def _check_prompt(name: str, text: str) -> None:
    if re.search("[\\ud800-\\udfff]", text):  # a tokenizer would raise
        raise OptionError(name, "is not valid Unicode")
    try:
        html.unescape(html.unescape(text))  # as pipelines do to clean a prompt
    except ValueError:
        raise OptionError(name, "holds an HTML character reference (&#...;) that is too long to read") from None


def _as_builtin(value: Any, kind: Any) -> Any:
    """Paths become text and NumPy's numbers become Python's. pandas writes a whole number as 5.0, which is taken."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    is_whole = isinstance(value, numbers.Integral) or (
        kind is int and float(value).is_integer() and abs(float(value)) < 2**53
    )
    return int(value) if is_whole else float(value)  # type: ignore[call-overload]
