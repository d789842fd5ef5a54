"""Time a cold start beside stock diffusers, on one folder of float32 shards that is written for the purpose.

Each rank starts, imports, and loads a Wan transformer in bfloat16. seqpar shards it over the ranks. diffusers'
`from_pretrained` loads it whole on each, as its context parallelism needs. The ranks are on the CPU, with one thread
each as under torchrun, and the files are in the page cache. Each figure is the least of several runs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = 3


def load(library: str, folder: Path) -> None:
    """Run on each rank. It prints the CPU seconds of its imports and of the loading."""
    import torch
    from diffusers import WanTransformer3DModel

    if library == "seqpar":
        from seqpar.comm import distributed
        from seqpar.weights import denoisers, placement
        from seqpar.weights.checkpoint import Checkpoint, Location
        from seqpar.weights.sources import Source

        store = torch.distributed.FileStore(os.environ["STORE"], int(os.environ["WORLD_SIZE"]))
        distributed.start(None, store, "cpu")
    imported = time.process_time()
    if library == "seqpar":
        source, index = Source("", folder), {"transformer": ("diffusers", "WanTransformer3DModel")}
        checkpoint = Checkpoint(source, index, {"transformer": Location(source, "transformer")}, is_modular=False)
        model, _ = denoisers.map_denoiser(checkpoint, "transformer")
        placement.place([model], "sharded", torch.device("cpu"), torch.bfloat16)
    else:
        WanTransformer3DModel.from_pretrained(folder / "transformer", torch_dtype=torch.bfloat16)
    print(json.dumps([imported, time.process_time() - imported]), flush=True)
    os._exit(0)


def start(library: str, folder: Path, ranks: int) -> list[float]:
    """The seconds until all the ranks have loaded, and the CPU seconds of the slowest one's imports and loading."""
    from seqpar import launch

    with tempfile.TemporaryDirectory() as scratch:
        shared = os.environ | {"OMP_NUM_THREADS": "1", "STORE": f"{scratch}/store"}
        command, began = [sys.executable, __file__, "--rank-of", library, str(folder)], time.perf_counter()
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        processes = [
            subprocess.Popen(command, env=shared | launch.rank_environment(n, ranks), **options) for n in range(ranks)
        ]
        seconds = [json.loads(process.communicate()[0].splitlines()[-1]) for process in processes]
    return [time.perf_counter() - began, *map(max, zip(*seconds))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    if (rank_of := parser.parse_args().rank_of) is not None:
        return load(rank_of[0], Path(rank_of[1]))
    from diffusers import WanTransformer3DModel

    with tempfile.TemporaryDirectory() as folder:
        model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=16)
        model.save_pretrained(Path(folder, "transformer"), max_shard_size="1GB")
        print(f"{4 * model.num_parameters() / 1e9:.1f} GB of float32. Each cell is seqpar / diffusers.\n")
        del model
        print("| ranks | until all have loaded, s | a rank's imports, CPU s | its loading, CPU s |\n|---|---|---|---|")
        for ranks in (1, 2, 4):
            runs = [[start(library, Path(folder), ranks) for library in ("seqpar", "diffusers")] for _ in range(RUNS)]
            ours, theirs = ([min(column) for column in zip(*each)] for each in zip(*runs))
            print(f"| {ranks} |", " | ".join(f"{a:.2f} / {b:.2f}" for a, b in zip(ours, theirs)), "|", flush=True)


if __name__ == "__main__":
    main()
