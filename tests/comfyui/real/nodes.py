"""Nodes that take the place of text encoders and of the VAE, and that bring about what only a GPU would."""

import comfy.model_management
import comfy.nested_tensor
import torch


def node(inputs, outputs, function, is_output=False):
    members = {"INPUT_TYPES": classmethod(lambda _: {"required": {name: (kind,) for name, kind in inputs.items()}})}
    members |= {"RETURN_TYPES": outputs, "FUNCTION": "run", "run": staticmethod(function), "CATEGORY": "testing"}
    return type("Node", (), members | {"OUTPUT_NODE": is_output})


def conditioning(width, seed):
    return ([[torch.randn(1, 12, width, generator=torch.Generator().manual_seed(seed)), {}]],)


def latents(shapes):
    tensors = [torch.zeros(list(map(int, shape.split()))) for shape in shapes.split(",")]
    return ({"samples": tensors[0] if len(tensors) == 1 else comfy.nested_tensor.NestedTensor(tensors)},)


def save(samples, path):
    tensors = samples["samples"].unbind() if samples["samples"].is_nested else [samples["samples"]]
    torch.save(torch.cat([x.flatten() for x in tensors]), path)
    return {}


def partly_loaded(model, copies):
    """On a CPU, ComfyUI loads every model whole. Here the first or the other copies keep half of theirs offloaded."""
    clone, first = model.clone(), model.model
    clone.patches_uuid = f"{clone.patches_uuid} {copies}"

    def offload_half(patcher):
        if copies == "all" or (patcher.model is first) == (copies == "first"):
            patcher.partially_unload(patcher.offload_device, patcher.model_size() // 2)
            assert patcher.model.lowvram_patch_counter > 0

    clone.add_callback("on_pre_run", offload_half)
    return (clone,)


def with_matmuls(model):
    """ComfyUI expands fp8 weights on a CPU. This turns on the path that rounds each input, on every copy."""
    clone = model.clone()

    def turn_on(patcher):
        for module in patcher.model.modules():
            if hasattr(module, "_full_precision_mm"):
                module._full_precision_mm = module.comfy_force_cast_weights = False

    clone.add_callback("on_pre_run", turn_on)
    return (clone,)


def cancelled(model):
    """Press Cancel in the middle of the denoiser's call."""

    def cancel(arguments, more):
        comfy.model_management.interrupt_current_processing()
        return more["original_block"](arguments)

    clone = model.clone()
    clone.set_model_patch_replace(cancel, "dit", "double_block", 3)
    return (clone,)


NODE_CLASS_MAPPINGS = {
    "TestConditioning": node({"width": "INT", "seed": "INT"}, ("CONDITIONING",), conditioning),
    "TestLatents": node({"shapes": "STRING"}, ("LATENT",), latents),
    "TestSave": node({"samples": "LATENT", "path": "STRING"}, (), save, is_output=True),
    "TestPartlyLoaded": node({"model": "MODEL", "copies": "STRING"}, ("MODEL",), partly_loaded),
    "TestWithMatmuls": node({"model": "MODEL"}, ("MODEL",), with_matmuls),
    "TestCancelled": node({"model": "MODEL"}, ("MODEL",), cancelled),
}
