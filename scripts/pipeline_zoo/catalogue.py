"""Every set-up by its pipeline's class name, and the pipelines that have none."""

from . import flux, images, modular, sound, videos, wan
from .setups import Setup

SETUPS: dict[str, Setup] = flux.SETUPS | images.SETUPS | wan.SETUPS | videos.SETUPS | sound.SETUPS | modular.SETUPS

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
    "No set-up has been written.": (
        "BriaFibo2Pipeline", "BriaFiboEditPipeline", "Cosmos3OmniPipeline", "EasyAnimateControlPipeline",
        "EasyAnimateInpaintPipeline", "GlmImagePipeline", "JoyImageEditPipeline", "JoyImageEditPlusPipeline",
        "Kandinsky6SRPipeline", "LTX2DFRPipeline", "LTX2DFRTemporalRefinePipeline", "LTX2HDRPipeline",
        "LongCatImageEditPipeline", "MotifVideoImage2VideoPipeline", "MotifVideoPipeline", "NucleusMoEImagePipeline",
        "QwenImage21Pipeline", "QwenImageEditInpaintPipeline", "SanaWMPipeline", "VisualClozeGenerationPipeline",
        "VisualClozePipeline", "ZImageOmniPipeline",
    ),
}  # fmt: skip

# This leaves out the modular pipelines that have no set-up.
NOT_BUILT: dict[str, str] = {name: reason for reason, names in _REASONS.items() for name in names}
