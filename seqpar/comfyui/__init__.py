"""An experimental ComfyUI node that spreads any model's tokens over several GPUs. See docs/comfyui.md."""

from .node import comfy_entrypoint

__all__ = ["comfy_entrypoint"]
