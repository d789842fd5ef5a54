"""The node as ComfyUI sees it: its inputs, and the wrapper that it adds to a clone of the model."""

import functools
import re
from typing import Any

import torch

from seqpar_kernels.errors import UsageError

from . import hooks, sampling, twins

_BACKENDS = {"exact": "auto", "8-bit (Triton)": "triton_int8", "8-bit (SageAttention)": "sage"}


async def comfy_entrypoint() -> Any:
    """ComfyUI calls this if it finds the name in a file in `custom_nodes`."""
    from comfy_api.latest import ComfyExtension, io

    class SequenceParallel(io.ComfyNode):
        @classmethod
        def define_schema(cls) -> Any:
            return io.Schema(
                node_id="SeqparSequenceParallel",
                display_name="Sequence Parallel (seqpar, experimental)",
                category="advanced/multigpu",
                description="Spreads each step's tokens over several GPUs. Put it anywhere before the sampler.",
                is_experimental=True,
                inputs=[
                    io.Model.Input("model"),
                    io.String.Input("gpus", default="all", tooltip="all, or the GPUs' numbers, such as 0,1"),
                    io.Combo.Input("attention", options=list(_BACKENDS), tooltip="8 bits are faster, and lossy"),
                ],
                outputs=[io.Model.Output()],
                hidden=[io.Hidden.unique_id],
            )

        @classmethod
        def execute(cls, model: Any, gpus: str, attention: str) -> Any:
            return io.NodeOutput(_with_wrapper(model, gpus, attention, cls.hidden.unique_id))

    class Extension(ComfyExtension):
        async def get_node_list(self) -> list[type]:
            return [SequenceParallel]

    return Extension()


def _with_wrapper(patcher: Any, gpus: str, attention: str, node_id: str) -> Any:
    """Nothing is loaded until a sampler runs, so the node sees the LoRAs that come after it too."""
    hooks.require_all()
    twins.check_mirrorable(patcher)
    devices = _devices(gpus, patcher.load_device)
    settings = sampling.Settings(devices, _BACKENDS[attention], functools.partial(_show, node_id))
    clone, kind = patcher.clone(), hooks.find("OUTER_SAMPLE")
    clone.remove_wrappers_with_key(kind, sampling.KEY)  # of two such nodes in a row, the later one counts
    clone.add_wrapper_with_key(kind, sampling.KEY, functools.partial(sampling.sample, settings))
    return clone


def _devices(gpus: str, own: torch.device) -> tuple[torch.device, ...]:
    """The model's own device comes first. On a CPU, each number stands for a thread, which serves only for testing."""
    if own.type not in ("cuda", "cpu"):
        raise UsageError(f"seqpar: the model runs on {own}, and the node needs CUDA")
    count = torch.cuda.device_count() if own.type == "cuda" else None
    words = re.split(r"[\s,;]+", gpus.strip().lower().replace("cuda:", "").strip(","))
    if words == ["all"]:
        indexes = list(range(count or 2))
    elif all(word.isdecimal() for word in words) and len(set(map(int, words))) == len(words):
        indexes = list(map(int, words))
    else:
        raise UsageError(f"seqpar: gpus must be all, or different numbers such as 0,1; got {gpus!r}")
    if count is not None and (count < 2 or max(indexes) >= count):
        sees = f"ComfyUI sees {count} {'GPU' if count == 1 else 'GPUs'}"
        raise UsageError(f"seqpar: gpus is {gpus!r}, but {sees}. If you have more, start it with --cuda-device all")
    if len(indexes) < 2:
        raise UsageError(f"seqpar: gpus must name at least two GPUs; got {gpus!r}")
    if own.type == "cpu":
        return (own,) * len(indexes)
    if (first := own.index or 0) not in indexes:
        raise UsageError(f"seqpar: gpus must include {first}, on which ComfyUI loads this model; got {gpus!r}")
    return tuple(torch.device("cuda", index) for index in sorted(indexes, key=lambda index: index != first))


def _show(node_id: str, text: str) -> None:
    """The page draws this text on the node. A program that imports ComfyUI as a library has no server."""
    if (server := getattr(hooks.find("PromptServer"), "instance", None)) is not None:
        server.send_progress_text(text, node_id)
