"""Find out how much of a prompt each of a pipeline's tokenizers keeps, by watching them during a dry run."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..prompt_limits import Reader

PROBES = {"prompt": "seqparprompt", "negative_prompt": "seqparnegative"}
"""Stands for each kind of prompt in that run. No template holds these words, and no cleaning changes them."""


@contextlib.contextmanager
def watching(pipeline: Any, max_sequence_length: int | None) -> Iterator[dict[str, list[Reader]]]:
    """Yields a dict that has the readers of each kind of prompt once the block has ended."""
    calls: list[tuple[Any, str, dict[str, Any]]] = []

    def watched(kind: Any) -> type:
        def call(self: Any, text: Any = None, *args: Any, **options: Any) -> Any:
            calls.extend((self, each, options) for each in (text if isinstance(text, list) else [text]))
            return kind.__call__(self, text, *args, **options)

        return type(kind.__name__, (kind,), {"__call__": call})

    inside = (getattr(component, "tokenizer", component) for component in pipeline.components.values())
    tokenizers = {id(each): (each, type(each)) for each in inside if hasattr(each, "model_max_length")}
    readers: dict[str, list[Reader]] = {}
    for tokenizer, kind in tokenizers.values():
        tokenizer.__class__ = watched(kind)  # Python looks `__call__` up on the class
    try:
        yield readers
    finally:
        for tokenizer, kind in tokenizers.values():
            tokenizer.__class__ = kind
    for option, probe in PROBES.items():
        own = [call for call in calls if isinstance(call[1], str) and probe in call[1]]
        found = [_reader(*call, probe, max_sequence_length) for call in own]
        # A pipeline may tokenise a prompt again, whole, only to warn of what it has cut.
        cutting = {id(reader.tokenizer) for reader in found if reader.limit is not None}
        readers[option] = [x for x in found if x.limit is not None or id(x.tokenizer) not in cutting]


def _reader(tokenizer: Any, text: str, options: dict[str, Any], probe: str, max_sequence_length: int | None) -> Reader:
    before, _, after = text.partition(probe)
    reader = Reader(tokenizer, None, before, after, options.get("add_special_tokens", True))
    if options.get("truncation") in (None, False, "do_not_truncate"):
        return reader
    limit = options.get("max_length") or tokenizer.model_max_length
    if max_sequence_length is not None and "CLIP" not in type(tokenizer).__name__:  # some cut the embedding again
        limit = min(limit, max_sequence_length + reader.count(text) - reader.count(probe))
    return reader._replace(limit=limit)
