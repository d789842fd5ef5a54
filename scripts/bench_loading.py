"""Host memory of the experts' weights on 1 and on 4 CPU ranks, from a 1 GB checkpoint written for the purpose."""

import argparse
import tempfile
from pathlib import Path

import psutil
import torch
from diffusers import WanTransformer3DModel

from seqpar import launch
from seqpar.comm import distributed
from seqpar.comm.agreement import all_gather_json
from seqpar.weights import denoisers
from seqpar.weights.checkpoint import Checkpoint, Location
from seqpar.weights.placement import WeightPlacement, place
from seqpar.weights.sources import Source

EXPERTS = ("transformer", "transformer_2")


def status(field: str) -> int:
    return 1024 * next(
        int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line
    )


def load(folder: str, placement: WeightPlacement) -> None:
    index = dict.fromkeys(EXPERTS, ("diffusers", "WanTransformer3DModel"))
    source, world = Source("", Path(folder)), distributed.world("cpu")
    checkpoint = Checkpoint(source, index, {name: Location(source, name) for name in EXPERTS}, is_modular=False)
    all_gather_json(world, None)
    before, resident = psutil.Process().memory_full_info().pss, status("VmRSS")
    experts = [denoisers.map_denoiser(checkpoint, name)[0] for name in EXPERTS]
    place(experts, placement, world.device, torch.float32)
    for parameter in (p for expert in experts for p in expert.parameters()):
        parameter.sum()  # bring in the mapped pages
    all_gather_json(world, None)
    ranks = all_gather_json(world, [psutil.Process().memory_full_info().pss - before, status("VmHWM") - resident])
    if world.rank == 0:
        total, peak = sum(pss for pss, _ in ranks), max(peak for _, peak in ranks)
        print(f"| {placement} | {world.size} | {total / 1e9:.2f} | {peak / 1e9:.2f} |", flush=True)


def rank_zero_alone(folder: str, placement: WeightPlacement) -> None:
    """One rank in a fresh process, so that this one's heap does not count."""
    process = torch.multiprocessing.get_context("spawn").Process(target=launch.run, args=(load, (folder, placement), 1))
    process.start()
    process.join()


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = WanTransformer3DModel(num_attention_heads=8, ffn_dim=2816, num_layers=8)
        for name in EXPERTS:
            model.save_pretrained(Path(folder, name))
        print(f"two experts, {8 * model.num_parameters() / 1e9:.2f} GB in all")
        del model
        print("| weights | ranks | total PSS, GB | a rank's peak RSS, GB |\n|---|---|---|---|", flush=True)
        for placement in ("resident", "sharded"):
            rank_zero_alone(folder, placement)
            launch.run(load, (folder, placement), 4, device="cpu")
