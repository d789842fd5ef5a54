"""Refuse a prompt whose end no text encoder would read, since a pipeline would cut it in silence."""

import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..options.spelling import OptionError, spell


class Reader(NamedTuple):
    """How one of a pipeline's tokenizers takes a prompt."""

    tokenizer: Any
    limit: int | None  # of the tokens that it keeps, if it cuts any
    before: str = ""  # the pipeline's template, around the prompt
    after: str = ""
    adds_special_tokens: bool = True

    def count(self, text: str) -> int:
        options = {"add_special_tokens": self.adds_special_tokens, "verbose": False}
        return len(self.tokenizer.encode(text, **options))


def most_tokens(text: str) -> int:
    """A bound that needs no tokenizer: each token holds at least one byte, and a few special ones are added."""
    return len(unicodedata.normalize("NFKC", text).encode()) + 4


def check(option: str, prompt: str, readers: Iterable[Reader], can_be_raised: Callable[[int], bool]) -> None:
    """`can_be_raised` says whether `max_sequence_length` could be given a value that has room for so many tokens."""
    shortfalls = []
    for reader in readers:
        tokens = reader.count(prompt)
        template = reader.count(reader.before + prompt + reader.after) - tokens
        if reader.limit is None or tokens + template <= reader.limit:
            return
        shortfalls.append((tokens, reader.limit - template))
    if shortfalls:
        tokens, room = max(shortfalls, key=lambda each: each[1] / each[0])
        advice = f", or raise max_sequence_length with {spell('pipeline_args')}" if can_be_raised(tokens) else ""
        raise OptionError(
            option, f"has {tokens} tokens, and this model reads only the first {room}; shorten it{advice}"
        )
