"""Check that all ranks of a group make the same call, and raise the same error on every rank if they do not."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from seqpar_kernels.errors import UsageError

from ..torch_private import unset_fake_temporarily
from ..torch_private.selective import hidden_from_policy
from .base import Comm

RankReport = tuple[Mapping[str, object], Sequence[int]]
"""What a rank reports about a call: the fields that must be equal on all ranks, and up to two counts that may differ.
"""


@hidden_from_policy
def require_agreement(comm: Comm, call: str, report: Callable[[], RankReport], hint: str = "") -> list[list[int]]:
    """Check that all ranks report the same fields, and return every rank's counts. It costs 24 bytes for each rank.

    `report` also validates this rank's arguments. If it raises ValueError on any rank, or a field differs, the ranks
    exchange the details and all raise the same ValueError. No transfer is left in flight, so the group stays usable.
    """
    if comm.size == 1:
        return [list(report()[1])]
    counts: Sequence[int] = ()
    try:
        fields, counts = report()
        state = {"fields": {"the call": call} | {name: str(value) for name, value in fields.items()}}
    except ValueError as error:
        state = {"error": {"message": str(error)}}
    digest = hashlib.blake2b(json.dumps(state).encode(), digest_size=7).digest()
    rows = _all_gather_ints(comm, [int.from_bytes(digest, "little"), *counts, 0, 0][:3])
    if "fields" in state and all(row[0] == rows[0][0] for row in rows):
        return [row[1 : 1 + len(counts)] for row in rows]
    raise UsageError(_error_message(call, all_gather_json(comm, state), hint))


@hidden_from_policy
def all_gather_json(comm: Comm, value: Any) -> list[Any]:
    """Return every rank's `value`. It is sent as JSON, so nothing from another rank is ever unpickled."""
    text = json.dumps(value).encode()
    lengths = [row[0] for row in _all_gather_ints(comm, [len(text)])]
    with unset_fake_temporarily():
        whole = comm.gather(torch.tensor(list(text), dtype=torch.uint8, device=comm.device), 0, lengths)
        return [json.loads(bytes(part.tolist())) for part in whole.cpu().split(lengths)]


def _all_gather_ints(comm: Comm, numbers: list[int]) -> list[list[int]]:
    with unset_fake_temporarily():
        # The receive buffer starts as our own numbers, so on torch's fake process group the ranks agree.
        rows = torch.tensor([numbers] * comm.size, device=comm.device)
        # For an all-to-all, NCCL would allocate buffers for every pair of ranks: 3 GB on each of 8 H100s.
        comm.all_gather(rows[comm.rank].clone(), rows.view(-1)).wait()
        return rows.tolist()


def _error_message(call: str, states: list[dict[str, Any]], hint: str) -> str:
    """Build the error message from every rank's error or fields."""
    errors = _by_value([state.get("error", {}).get("message") for state in states])
    errors.pop(None, None)
    if errors:
        return "; ".join(f"{message} (on {ranks})" for message, ranks in errors.items())
    names = dict.fromkeys(name for state in states for name in state["fields"])
    values = {name: _by_value([state["fields"].get(name, "absent") for state in states]) for name in names}
    differences = [
        f"{name} is " + ", ".join(f"{value} on {ranks}" for value, ranks in found.items())
        for name, found in values.items()
        if len(found) > 1
    ]
    if len(values["the call"]) > 1:  # then the other fields are not comparable
        return f"the ranks are out of step: {differences[0]}"
    return f"the ranks disagree in {call}: {'; '.join(differences[:6])}. {hint}".rstrip()


def _by_value(values: list[str | None]) -> dict[str | None, str]:
    """Map each distinct value to a phrase that names the ranks that have it, such as "ranks 0, 2"."""
    ranks = {value: [str(rank) for rank, other in enumerate(values) if other == value] for value in values}
    return {value: f"{'ranks' if len(found) > 1 else 'rank'} {', '.join(found)}" for value, found in ranks.items()}
