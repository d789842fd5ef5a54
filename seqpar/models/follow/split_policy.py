"""Decide which full tensors start to be sharded, and how.

Any choice is exact, as long as all ranks make the same one.
"""

import math
from collections.abc import Sequence

from ...comm import Comm
from ..sharded.spec import Runs, TokenSplit, even_runs, merge_runs

_MIN_TOKENS = 8  # a shorter sequence is not worth sharding
_MIN_UNBATCHED_ROWS = 32  # in a matrix, fewer rows than this are more likely a batch than tokens
_MAX_PROMPT_TOKENS = 1024  # a longer sequence is never taken for a prompt


class SplitPolicy:
    """Remembers how each sequence length is split in one call.

    Splits are cached, so that a checkpoint's recomputation shards as the forward pass did.
    """

    def __init__(self, comm: Comm) -> None:
        self._comm = comm
        self._runs: dict[int, Runs] = {}
        self._starts: dict[tuple[int, ...], TokenSplit | None] = {}
        self._longest = 0.0

    def split(self, start: int, stop: int, tokens: int) -> TokenSplit:
        """Return the split that other tensors with this many tokens have, so that combining them sends nothing."""
        if tokens not in self._runs:
            self._runs[tokens] = even_runs(tokens, self._comm.size)
        self._longest = max(self._longest, tokens)
        return TokenSplit(self._comm.key, start, stop, self._runs[tokens])

    def seen(self, split: TokenSplit, tokens: int) -> None:
        """Adopt an existing tensor's split for its token count, if that count is new and the split is nearly even."""
        if tokens not in self._runs and max(split.lengths()) <= 1.25 * tokens / self._comm.size + 1:
            self._runs[tokens] = split.runs

    def of_patches(self, tokens: int) -> TokenSplit | None:
        """Return the split for (batch, patches, width).

        Patches are the image, so from now on any prompt counts as short.
        """
        if self._comm.size == 1 or tokens < max(_MIN_TOKENS, self._comm.size):
            return None
        self._longest = math.inf
        return self.split(1, 2, tokens)

    def of_rows(self, rows: Sequence[int]) -> TokenSplit | None:
        """Return the split for a linear layer's input, or None to leave it whole.

        `rows` is its shape without the last size.
        """
        key = tuple(rows)
        if key not in self._starts:
            self._starts[key] = self._choose(key) if rows and math.prod(rows) and self._comm.size > 1 else None
        return self._starts[key]

    def _choose(self, rows: tuple[int, ...]) -> TokenSplit | None:
        ranks = self._comm.size
        # Dimension 0 is sharded if it is larger than the others together. Otherwise it is the batch.
        start = 0 if rows[0] > math.prod(rows[1:]) else 1
        if start == len(rows):
            return None
        stop = start + 1
        while stop < len(rows) and start and math.prod(rows[start:stop]) < 32 * ranks:
            stop += 1
        tokens = math.prod(rows[start:stop])
        if len(rows) == 1:
            for length, runs in self._runs.items():
                if (
                    tokens % length == 0 and length >= _MIN_UNBATCHED_ROWS and tokens // length <= 64
                ):  # these rows are a batch of known sequences, flattened
                    return TokenSplit(self._comm.key, 0, 1, merge_runs(runs * (tokens // length)))
        if tokens < max(_MIN_UNBATCHED_ROWS if len(rows) == 1 else _MIN_TOKENS, ranks):
            return None
        # A prompt stays whole until it attends, so that as cross-attention's keys it needs no communication.
        if tokens <= _MAX_PROMPT_TOKENS and 2 * tokens <= self._longest and tokens not in self._runs:
            return None
        return self.split(start, stop, tokens)
