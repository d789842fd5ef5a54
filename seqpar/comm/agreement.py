"""Make the ranks of a group agree on a call, or all raise the same error."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from seqpar_kernels.errors import UsageError

from ..torch_private import unset_fake_temporarily
from .base import Comm

Report = tuple[Mapping[str, object], Sequence[int]]
"""The fields that must be alike on every rank, and up to two counts that may differ."""


def agree(comm: Comm, call: str, report: Callable[[], Report], hint: str = "") -> list[list[int]]:
    """Every rank's counts, for the price of one 24-byte message a rank.

    `report` also checks this rank's arguments. If it raises ValueError anywhere, or a field differs, the ranks swap
    the details and all raise the same ValueError. Nothing is left in flight, so the group stays usable.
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
    rows = _share_numbers(comm, [int.from_bytes(digest, "little"), *counts, 0, 0][:3])
    if "fields" in state and all(row[0] == rows[0][0] for row in rows):
        return [row[1 : 1 + len(counts)] for row in rows]
    raise UsageError(_complaint(call, share(comm, state), hint))


def share(comm: Comm, value: Any) -> list[Any]:
    """Every rank's `value`, which travels as JSON: nothing from another rank is unpickled."""
    text = json.dumps(value).encode()
    lengths = [row[0] for row in _share_numbers(comm, [len(text)])]
    with unset_fake_temporarily():
        whole = comm.gather(torch.tensor(list(text), dtype=torch.uint8, device=comm.device), 0, lengths)
        return [json.loads(bytes(part.tolist())) for part in whole.cpu().split(lengths)]


def _share_numbers(comm: Comm, numbers: list[int]) -> list[list[int]]:
    with unset_fake_temporarily():
        # The receive buffer starts as our own numbers, so on torch's fake process group the ranks agree.
        send, rows = (torch.tensor([numbers] * comm.size, device=comm.device) for _ in range(2))
        sizes = [len(numbers)] * comm.size
        comm.all_to_all(send.view(-1), sizes, rows.view(-1), sizes).wait()
        return rows.tolist()


def _complaint(call: str, states: list[dict[str, Any]], hint: str) -> str:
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
    ranks = {value: [str(rank) for rank, other in enumerate(values) if other == value] for value in values}
    return {value: f"rank{'s' * (len(found) > 1)} {', '.join(found)}" for value, found in ranks.items()}
