"""Choose the parallel degrees that suit the links between the GPUs."""

import functools
import os
import subprocess

from seqpar_kernels.errors import UsageError


def choose_degrees(
    world: int,
    ulysses: int | None = None,
    ring: int | None = None,
    cfg: int = 1,
    dp: int = 1,
    per_node: int | None = None,
    heads: int | None = None,
) -> tuple[int, int]:
    """Validate the degrees for `world` ranks and return `(ulysses, ring)`, choosing any that is None.

    Ulysses sends the fewest bytes but needs every link at once, so it takes the ranks of one node, and the ring, whose
    one transfer a step hides under compute, crosses nodes. A degree that does not divide `heads` leaves ranks idle.
    """
    given = {"ulysses": ulysses, "ring": ring, "cfg": cfg, "dp": dp}
    for name, degree in given.items():
        if not (type(degree) is int and degree >= 1) and not (degree is None and name in ("ulysses", "ring")):
            raise UsageError(f"the {name} degree must be a positive integer, got {degree!r}")
    if cfg > 2:
        raise UsageError(f"cfg must be 1 or 2, since guidance has two passes, got {cfg}")
    rest, remainder = divmod(world, (ulysses or 1) * (ring or 1) * cfg * dp)
    if remainder or (ulysses and ring and rest != 1):
        product = " x ".join(f"{name} {n}" for name, n in given.items() if n and (n > 1 or name in ("ulysses", "ring")))
        raise UsageError(f"the degrees ({product}) do not fit the world size {world}; their product must equal it")
    if ulysses or ring:
        return ulysses or rest, ring or rest
    node = per_node or world
    best = max(n for n in range(1, rest + 1) if rest % n == 0 and node % n == 0 and (heads or n) % n == 0)
    return best, rest // best


def ranks_per_node() -> int | None:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if "LOCAL_WORLD_SIZE" in os.environ else None


@functools.cache
def has_nvlink() -> bool:
    """Return whether NCCL can use NVLink here. When in doubt it says no, as needless overlap costs little."""
    if os.environ.get("NCCL_P2P_DISABLE") == "1":
        return False
    try:
        table = subprocess.run(["nvidia-smi", "topo", "-m"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    rows = [line.split() for line in table.splitlines() if line.startswith("GPU")]
    links = [cell for row in rows for cell in row[1 : 1 + len(rows)] if cell != "X"]
    return bool(links) and all(link.startswith("NV") for link in links)
