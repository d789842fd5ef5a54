"""Check that splitting the VAE over ranks and into bands gives the result of this release of diffusers.

Both restate how its layers pad, cache frames and follow one another, which a release could change without renaming
anything. The check runs on the CPU, on a narrow VAE with the same layers and random weights, with threads as two ranks.
"""

import copy
import functools
import json
import queue
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.fused import operators

from ...comm import Comm, Transfer
from .layout import DEFAULTS, layout
from .stock import stock_class

_LATENT_ROWS = 16  # enough that a band's extra rows do not reach across the whole picture
_NARROW = {"base_dim": 4, "decoder_base_dim": 4, "z_dim": 4}

Split = Callable[[Any, Comm, int], object]
"""Makes a VAE run on its rank's rows, in this many bands."""


def splits_exactly(vae: Any, split: Split) -> bool:
    """It is checked once for each arrangement of layers."""
    config = {name: vae.config.get(name, default) for name, default in DEFAULTS.items()} | _NARROW
    config["attn_scales"] = vae.config.get("attn_scales", [])
    check = functools.partial(_check, stock_class(vae), config, split)
    return operators.passes_self_test("split VAE", json.dumps(config), check)


class _Pair(Comm):
    """One of two ranks that are threads. None in the inbox says that the other has ended."""

    def __init__(self, rank: int, inboxes: Sequence["queue.SimpleQueue[Tensor | None]"]) -> None:
        super().__init__(rank, 2, torch.device("cpu"))
        self.inbox, self.outbox = inboxes[rank], inboxes[1 - rank]

    def all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer[None]:
        sent, received, peer = send.split(list(send_sizes)), receive.split(list(receive_sizes)), 1 - self.rank
        received[self.rank].copy_(sent[self.rank])
        return self.send_recv({peer: sent[peer]}, {peer: received[peer]})

    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        for x in sends.values():
            self.outbox.put(x.clone())
        for x in receives.values():
            if (arrived := self.inbox.get()) is None:
                raise RuntimeError("the other rank has failed")
            x.copy_(arrived)
        return Transfer(lambda: None)


@torch.no_grad()
def _check(cls: Any, config: dict[str, Any], split: Split) -> None:
    with operators.seeded_generator():
        stock = cls(**config).float().eval()
        unit = layout(config, "encode").pixels_per_latent
        channels = config["in_channels"] // (config["patch_size"] or 1) ** 2
        video, latents = torch.randn(1, channels, 9, _LATENT_ROWS * unit, unit), torch.randn(1, 4, 3, _LATENT_ROWS, 1)

    def run(vae: Any) -> list[Tensor]:
        return [vae.encode(video).latent_dist.parameters, vae.decode(latents).sample]

    @torch.no_grad()
    def run_on_rank(comm: _Pair) -> None:
        try:
            for bands in (1, 2):
                split(vae := copy.deepcopy(stock), comm, bands)
                operators.assert_close(run(vae), expected, torch.float32)
        finally:
            comm.outbox.put(None)

    expected = run(stock)
    inboxes: list[queue.SimpleQueue[Tensor | None]] = [queue.SimpleQueue(), queue.SimpleQueue()]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run_on_rank, [_Pair(rank, inboxes) for rank in (0, 1)]))
