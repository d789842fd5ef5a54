"""Every set-up by its pipeline's class name, and the pipelines that have none."""

from . import flux, images, modular, sound, videos, vision_language, wan
from .setups import Setup

_MODULES = flux, images, vision_language, wan, videos, sound, modular
SETUPS: dict[str, Setup] = {name: setup for module in _MODULES for name, setup in module.SETUPS.items()}

_REASONS = {
    "It needs cosmos_guardrail.": (
        "Cosmos2TextToImagePipeline", "Cosmos2VideoToWorldPipeline", "Cosmos2_5_PredictBasePipeline",
        "Cosmos2_5_TransferPipeline", "CosmosTextToWorldPipeline", "CosmosVideoToWorldPipeline",
    ),
    "It needs torchvision.": ("OmniGenPipeline",),
    "It needs OpenCV and face models.": ("ConsisIDPipeline",),
    "Stock diffusers fails: it reads `guidance_embeds`, which Chroma's transformer lacks.": ("ChromaInpaintPipeline",),
    "It takes class labels, and no text, picture or video.": ("DiTPipeline",),
    "The tests have their own tiny Wan.": ("WanPipeline", "WanImageToVideoPipeline"),
    "Stock diffusers fails: it passes `encode_prompt` an unknown argument.": ("EasyAnimateControlPipeline",),
    "Its inputs are tensors, camera poses or a grid of pictures, which no flag gives.": (
        "EasyAnimateInpaintPipeline", "LTX2DFRTemporalRefinePipeline", "SanaWMPipeline",
        "VisualClozeGenerationPipeline", "VisualClozePipeline",
    ),
    "No set-up has been written for its model that generates image tokens.": ("GlmImagePipeline",),
}  # fmt: skip

# This leaves out the modular pipelines that have no set-up.
NOT_BUILT: dict[str, str] = {name: reason for reason, names in _REASONS.items() for name in names}
