"""Name an option in a message the way that the caller wrote it: `--num-frames`, or `num_frames`.

Each front end activates its `Spelling` around the work that it asks for, and messages call `spell`.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from seqpar_kernels.errors import UsageError


@dataclass(frozen=True)
class Spelling:
    """An option is spelt as in `names` if it is there, and otherwise as a flag or as a keyword."""

    as_flags: bool
    names: Mapping[str, str] = field(default_factory=dict)

    def of(self, option: str) -> str:
        return self.names.get(option) or (flag(option) if self.as_flags else option)

    def is_flag(self, option: str) -> bool:
        """Whether the option was given on a command line."""
        return self.as_flags and option not in self.names

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


FLAGS, KEYWORDS = Spelling(as_flags=True), Spelling(as_flags=False)
_current = contextvars.ContextVar("spelling", default=FLAGS)


def flag(option: str) -> str:
    return "--pipeline-arg" if option == "pipeline_args" else f"--{option.replace('_', '-')}"


def current() -> Spelling:
    return _current.get()


def spell(option: str, value: object = None) -> str:
    """The option's name as the caller writes it, followed by `value` if one is given."""
    name = current().of(option)
    if value is None:
        return name
    return f"{name} {value}" if current().is_flag(option) else f"{name}={value!r}"


class OptionError(UsageError):
    """A mistake in the value of one option. The message is the option's name followed by `complaint`."""

    def __init__(self, option: str, complaint: str) -> None:
        self.option = option
        self.spelt = spell(option)
        super().__init__(self.spelt + ("" if complaint.startswith(":") else " ") + complaint)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return UsageError, (str(self),)  # another process would spell the option afresh, and perhaps differently
