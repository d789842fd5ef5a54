"""Count what one block of Wan A14B at 720p does on one of 8 ranks, on tensors without data.

"GB" is what its operators read and write outside attention, the transfers and the main matmuls. A recipe's LoRA is
merged where seqpar quantises the weights, so the loader decides here whether it runs beside them. The script exits
non-zero if the fp8 block with that LoRA is over its target.
"""

import collections
import functools
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

sys.path.insert(0, str(Path(__file__).parents[1]))
import seqpar
from scripts import trace_real_size
from scripts.support.traffic import Traffic
from scripts.trace_real_size import Job
from seqpar.options.declarations import LoadOptions
from seqpar.weights import placement
from seqpar.weights.loras import model_loras

TARGET_BYTES, TARGET_LAUNCHES = 4.5e9, 45
RANKS, LORA_RANK = 8, 64
_MAIN_WORK = {"addmm", "linear_gelu", "fp8_linear", "int8_linear", "alltoall_base_"}


class Count(NamedTuple):
    moved_bytes: int
    launches: collections.Counter[str]


@torch.no_grad()
def count(quantization: str | None, lora: str | None, model_name: str = "I2V-A14B", fused: bool = True) -> Count:
    """`lora` is "recipe", "added" or None. It counts the second block, since the first also prepares the call."""
    is_merged = lora == "recipe" and model_loras.merges_base(LoadOptions(quantization=quantization), False)
    lora_rank = 0 if lora is None or is_merged else LORA_RANK
    job = Job(RANKS, 1, "resident", "h100", model_name, quantization, fused, lora_rank, layers=2)
    traffic = Traffic(is_counting=False)

    def start_counting(*_: object) -> None:
        traffic.is_counting = True

    def stop_counting(*_: object) -> None:
        traffic.is_counting = False

    start_counting.tokenwise = stop_counting.tokenwise = True
    with trace_real_size.fake_group(RANKS), trace_real_size.as_on_an_h100():
        mesh = seqpar.init(RANKS, overlap=False, device="cpu")
        with FakeTensorMode(allow_non_fake_inputs=True):
            model = trace_real_size.build(trace_real_size.deployment(job).model)
            convert = functools.partial(trace_real_size.convert, job)
            placement.place([model], "resident", mesh.device, torch.bfloat16, convert=convert)
            seqpar.parallelize(model, mesh, fuse_norms=fused)
            model.blocks[1].register_forward_pre_hook(start_counting)
            model.blocks[1].register_forward_hook(stop_counting)
            inputs = trace_real_size.inputs(model_name)
            with traffic:
                model(*inputs)
    return Count(traffic.bytes_outside(_MAIN_WORK), traffic.launches)


def main() -> int:
    print("| linear layers | no LoRA | the recipe's LoRA | a LoRA that is not merged |\n|---|---|---|---|")
    counts = {}
    for quantization in (None, "fp8", "int8"):
        counts[quantization] = row = [count(quantization, lora) for lora in (None, "recipe", "added")]
        cells = (f"{each.moved_bytes / 1e9:.1f} GB, {each.launches.total()} launches" for each in row)
        print(f"| {quantization or 'bfloat16'} | {' | '.join(cells)} |")
    recipe = counts["fp8"][1]
    print("\nfp8 with the recipe's LoRA launches", dict(recipe.launches))
    return 0 if recipe.moved_bytes <= TARGET_BYTES and recipe.launches.total() <= TARGET_LAUNCHES else 1


if __name__ == "__main__":
    sys.exit(main())
