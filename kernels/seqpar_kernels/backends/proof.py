"""A backend's check on the user's GPU, against plain operations, before `auto` first picks it."""

import torch
from torch import Tensor

from .. import operators
from ..backend import Kernels
from ..contract import Case
from ..merging import nothing
from ..pieces import edge_mask
from ..regions import Patch, Tiles
from . import reference

_TOKENS, _TILE = 150, 128


def attends_rightly(name: str, kernels: Kernels, case: Case) -> bool:
    if not torch.cuda.is_available():  # a test's stand-in for a GPU, where only the interpreter can run anything
        return not (kernels.fused and operators.interpreted()) or _proves(name, kernels, case, torch.device("cpu"))
    return _proves(name, kernels, case, torch.device("cuda", torch.cuda.current_device()))


def _proves(name: str, kernels: Kernels, case: Case, device: torch.device) -> bool:
    return operators.proves(f"{name} attention", case, lambda: _check(kernels, case, device))


@torch.no_grad()
def _check(kernels: Kernels, case: Case, device: torch.device) -> None:
    """q, k and v lie side by side in each token's row, as the schedulers pack them."""
    like, dims = torch.empty(0, dtype=case.dtype, device=device), [n + -n % 8 for n in (case.head_dim, case.value_dim)]
    rows = operators.noise(like, 1, _TOKENS, 2 * (2 * dims[0] + dims[1]))
    q, k, v = (x.unflatten(2, (2, -1)) for x in rows.split([2 * dims[0], 2 * dims[0], 2 * dims[1]], 2))
    key_mask = (torch.arange(_TOKENS, device=device) % 3 != 1)[None] if case.masked else None
    keywords = {"scale": dims[0] ** -0.5, "causal": case.causal, "key_mask": key_mask}
    pattern, pairs = _pattern(case, device)
    plain = keywords | {"key_mask": pairs if key_mask is None else pairs & key_mask[:, None]}

    found = out, lse = kernels.forward(q, k, v, **keywords, **pattern)
    # In float64, which no TF32 setting of the user's can blur.
    expected = reference.forward(q.double(), k.double(), v.double(), **plain)  # type: ignore[arg-type]
    operators.assert_close(found, expected, case.dtype)
    if kernels.fused:  # as in a ring
        resumed = kernels.forward(q, k, v, **keywords, **pattern, running=nothing(q, dims[1]))
        operators.assert_close(resumed, expected, case.dtype)
    if case.backward and kernels.backward is not None:
        saved = operators.noise(out, seed=1), q, k, v, out, lse.contiguous()
        grads = kernels.backward(*saved, **keywords, **pattern, **({"dlse": None} if kernels.fused else {}))
        operators.assert_close(grads, reference.backward(*(x.double() for x in saved), **plain), case.dtype)  # type: ignore[arg-type]


def _pattern(case: Case, device: torch.device) -> tuple[dict[str, object], Tensor]:
    """The keywords for a pattern of the case's sort, and its mask. Every row keeps a key."""
    tokens, banded = range(_TOKENS), case.pattern not in (None, "tiles")
    patch = Patch(tokens, tokens, -40 if banded else -_TOKENS, 0 if case.causal else _TOKENS)
    pairs = edge_mask(patch, device)
    if case.pattern == "tiles":
        pairs[:, :_TILE, _TILE:] = False
        return {"tiles": Tiles(torch.ones(1, 1, 2, 2, dtype=torch.bool, device=device).tril(), _TILE)}, pairs
    return {"band": (patch,)} if banded else {}, pairs
