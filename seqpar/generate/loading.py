"""Build the stock pipeline from a checkpoint, and encode the prompts once for all ranks."""

import gc
from typing import Any

import accelerate
import diffusers
import torch
import transformers
from peft.tuners.lora import LoraLayer
from torch import Tensor

from seqpar_kernels.errors import UsageError

from .. import topology
from ..comm import Comm
from . import weights
from .placement import Placement, place
from .request import Request, compute_dtype, lora_file

TEXT_TOKENS = 512  # as the pipelines pad their prompts


def quiet_libraries() -> None:
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()


def _component(request: Request, name: str, dtype: torch.dtype | None = None) -> Any:
    """A component by the class that the index names, which must be diffusers' or transformers' own."""
    library, class_name = request.checkpoint.index.get(name) or (None, None)
    if library is None:
        return None
    cls = getattr({"diffusers": diffusers, "transformers": transformers}.get(library), str(class_name), None)
    if cls is None:
        raise UsageError(f"--model-path: its {name} is a {library}.{class_name}, which generate does not load")
    options: dict[str, Any] = {} if dtype is None else {"use_safetensors": True}
    if dtype is not None and library == "transformers":  # diffusers loads in float32 unless told otherwise
        options["dtype"] = dtype
    if name == "tokenizer":
        options["trust_remote_code"] = False
    return cls.from_pretrained(request.checkpoint.folder / name, **options)


def encode_prompts(request: Request, device: torch.device) -> Tensor:
    """(1 + prompts, tokens, width) on the host, the negative prompt first. The text encoder is gone on return."""
    encoder = _component(request, "text_encoder", compute_dtype(device))
    if request.flags.text_encoder_cpu_offload and device.type == "cuda":
        accelerate.cpu_offload(encoder, device)  # each layer visits the GPU while it runs
    else:
        encoder.to(device)
    pipeline = diffusers.WanPipeline(_component(request, "tokenizer"), encoder, vae=None, scheduler=None)
    options = {"do_classifier_free_guidance": False, "max_sequence_length": TEXT_TOKENS, "device": device}
    texts = [request.flags.negative_prompt or "", *request.prompts]
    embeddings = torch.cat([pipeline.encode_prompt(text, **options)[0].cpu() for text in texts])
    del pipeline, encoder
    gc.collect()
    return embeddings.to(compute_dtype(device))


def share_prompt(embeddings: Tensor | None, index: int, request: Request, world: Comm) -> Tensor:
    shape = (1, TEXT_TOKENS, request.checkpoint.transformer.get("text_dim", 4096))
    mine = torch.empty(shape) if embeddings is None else embeddings[index : index + 1]
    return world.broadcast(mine.to(world.device, compute_dtype(world.device)))


def load_vae(request: Request, device: torch.device) -> Any:
    """In float32 on GPUs too, as Wan's authors and diffusers run it."""
    return _component(request, "vae", torch.float32).requires_grad_(False).to(device)


def placement(request: Request, device: torch.device) -> Placement:
    flags = request.flags
    if device.type == "cuda" and (flags.dit_layerwise_offload or flags.dit_cpu_offload):
        return "streamed" if flags.dit_layerwise_offload or flags.use_fsdp_inference else "parked"
    return "sharded" if flags.use_fsdp_inference else "resident"


def load_pipeline(request: Request, vae: Any, world: Comm) -> Any:
    checkpoint, flags, device = request.checkpoint, request.flags, world.device
    experts: dict[str, Any] = {name: weights.open_expert(checkpoint, name) for name in checkpoint.experts}
    weights.check_fit(
        list(experts.values()), placement(request, device), device, world.size, topology.ranks_per_node() or 1
    )
    parts = {"tokenizer": None, "text_encoder": None, "vae": vae, "scheduler": _component(request, "scheduler")}
    parts |= {
        name: checkpoint.index[name] for name in ("boundary_ratio", "expand_timesteps") if name in checkpoint.index
    }
    stock = diffusers.WanPipeline
    if request.image is not None:
        stock, encoder = diffusers.WanImageToVideoPipeline, _component(request, "image_encoder", torch.float32)
        parts |= {
            "image_processor": _component(request, "image_processor"),
            "image_encoder": encoder and encoder.to(device),
        }

    class Pipeline(stock):  # type: ignore[valid-type, misc]
        _execution_device = device  # diffusers infers it from the weights, which may be on the host

    pipeline = Pipeline(**parts, **experts)
    for name, expert in experts.items():
        own = name == "transformer_2" and flags.lora_path_2 is not None
        if (source := flags.lora_path_2 if own else flags.lora_path) is not None:
            _add_lora(pipeline, expert, "--lora-path" + "-2" * own, source, flags.lora_scale)
    dtype = compute_dtype(device)
    place(list(experts.values()), placement(request, device), device, dtype, flags.pin_cpu_memory)
    if flags.enable_torch_compile:
        for block in (block for expert in experts.values() for block in expert.blocks):
            block.compile(dynamic=False)
    return pipeline


def _add_lora(pipeline: Any, expert: Any, flag: str, source: str, scale: float | None) -> None:
    path = lora_file(flag, source)
    try:
        options = {"weight_name": path.name, "use_safetensors": True, "return_lora_metadata": True}
        state, metadata = pipeline.lora_state_dict(str(path.parent), **options)
        state = pipeline._maybe_expand_t2v_lora_for_i2v(expert, state)
        prefix = "transformer" if any(key.startswith("transformer.") for key in state) else None
        expert.load_lora_adapter(state, prefix=prefix, adapter_name="default", metadata=metadata)
    except (KeyError, RuntimeError, ValueError) as error:
        raise UsageError(f"{flag} {source!r} is not a LoRA for this model: {str(error)[:300]}") from None
    adapted = sum(isinstance(module, LoraLayer) for module in expert.modules())
    if not adapted or adapted != sum(key.endswith("lora_A.weight") for key in state):
        raise UsageError(f"{flag} {source!r} is not a LoRA for this model: only {adapted} of its layers exist here")
    if scale is not None:
        expert.set_adapters("default", scale)
