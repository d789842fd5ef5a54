"""What a pipeline's signature does not say about it."""

import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Quirks:
    needs: tuple[str, ...] = ()  # arguments that it cannot do without, if it has them, though they default to None
    several_images: bool = False  # a list of images is one request's inputs; for other pipelines it would be a batch
    image_is_reference: bool = False  # its `image` keeps its own shape, and does not line up with the result
    enlarges_its_input: bool = False  # so that input is not scaled to the result's size
    follows_video: bool = False  # each frame of its result belongs to one frame of its video, which it does not extend
    takes_alpha: bool = False  # its images are RGBA
    fps: float = 24  # if its call takes no frame rate
    video_mask: bool = False  # its mask is a list of frames
    sound_rate: int | None = None  # it takes `audio` as mono samples at this rate
    reference_classes: str | None = None  # the module of the classes that wrap each entry of its `references`
    only_tiled_vae: bool = False
    refusal: str | None = None  # why it is not run at all
    changes_tokens_between_blocks: bool = False  # then the step cache would count that change twice


_NEEDS_IMAGE = r"(Image|Img)(To|2)[A-Z]|(?<!T)I2V|I2I|Edit|Inpaint|Fill|Animate|Layered|Framepack"

# Each pattern that is found in a pipeline's class name sets these fields.
_TABLE: dict[str, dict[str, Any]] = {
    _NEEDS_IMAGE: {"needs": ("image", "images")},
    r"Inpaint|Fill": {"needs": ("mask_image", "control_mask", "mask_video", "video")},
    r"VideoToVideo|LucyEdit": {"needs": ("video",)},
    r"Control": {"needs": ("control_image", "control_video"), "changes_tokens_between_blocks": True},
    r"WanAnimate": {"needs": ("pose_video", "face_video", "driving_video"), "changes_tokens_between_blocks": True},
    r"Flux[23]|EditPlus|QwenImage21|GlmImage|OmniGen|ZImageOmni|VACE": {"several_images": True},
    r"(?<!Chrono)Edit(?!Inpaint)|Kontext(?!Inpaint)|Flux[23](?!.*Inpaint)|QwenImage21|GlmImage|Omni|Fibo|Layered|"
    r"Animate(?![d2])": {"image_is_reference": True},
    r"SR(Pipeline|Modular)|Upscale|Upsample": {"enlarges_its_input": True, "follows_video": True},
    r"VACE|Control|(?<!Forcing)VideoToVideo|LucyEdit|WanAnimate|Inpaint": {"follows_video": True},
    r"VACE": {"video_mask": True, "changes_tokens_between_blocks": True},
    r"^Wan|LucyEdit|ChronoEdit": {"fps": 16},
    r"WanAnimatePipeline": {"fps": 30},
    r"KandinskyS2V": {"sound_rate": 16000},
    r"MiniMaxH3Modular": {"reference_classes": "diffusers.modular_pipelines.minimax_h3.references"},
    r"Layered|QwenImage21": {"takes_alpha": True},
    r"HDR": {"refusal": "makes linear HDR values, and none of the output formats can hold those"},
    r"Allegro": {"only_tiled_vae": True},
}


def of(pipeline_name: str) -> Quirks:
    rows = [row for pattern, row in _TABLE.items() if re.search(pattern, pipeline_name)]
    fields = {name: value for row in rows for name, value in row.items()}
    fields["needs"] = tuple(name for row in rows for name in row.get("needs", ()))
    return Quirks(**fields)
