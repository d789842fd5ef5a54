"""Wan's other pipelines, and the video pipelines that descend from Wan."""

import diffusers

from .media import clip, mask
from .parts import LATENT, WIDTH, clip_processor, denoiser, flow, t5, text, vision, wan_vae
from .setups import EDIT, SHORT, Parts, family

CONDITIONED = 2 * LATENT + 4  # The noise, the first frame's latents and its mask.
_SEES = {"in_channels": CONDITIONED, "image_dim": WIDTH, "added_kv_proj_dim": WIDTH}


def around(model: object, **others: object) -> Parts:
    """Return Wan's usual components around this denoiser."""
    return (
        text(t5("UMT5EncoderModel"))
        | {
            "transformer": model,
            "vae": wan_vae(),
            "scheduler": diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
            "image_encoder": vision(),
            "image_processor": clip_processor(),
        }
        | others
    )


def wan(name: str) -> Parts:
    """Lucy Edit joins the source video's latents to the noise."""
    return around(denoiser("WanTransformer3DModel", in_channels=2 * LATENT if "Lucy" in name else LATENT))


def vace(name: str) -> Parts:
    return around(denoiser("WanVACETransformer3DModel", vace_layers=[0, 1], vace_in_channels=2 * LATENT + 64))


def animate(name: str) -> Parts:
    return around(
        denoiser(
            "WanAnimateTransformer3DModel",
            latent_channels=LATENT,
            motion_encoder_size=16,
            motion_encoder_channel_sizes={"4": 16, "8": 16, "16": 16},
            motion_style_dim=16,
            motion_dim=4,
            motion_encoder_dim=16,
            face_encoder_hidden_dim=16,
            inject_face_latents_blocks=2,
            **_SEES,
        )
    )


def chrono_edit(name: str) -> Parts:
    return around(denoiser("ChronoEditTransformer3DModel", **_SEES), scheduler=flow())


def skyreels(name: str) -> Parts:
    sees = _SEES if name == "SkyReelsV2ImageToVideoPipeline" else {}
    return around(denoiser("SkyReelsV2Transformer3DModel", **sees))


def helios(name: str) -> Parts:
    stages = {} if "Pyramid" in name else {"stages": 1, "stage_range": [0, 1]}
    scheduler = diffusers.HeliosScheduler(use_dynamic_shifting=True, gamma=0.3, **stages)
    return around(denoiser("HeliosTransformer3DModel"), scheduler=scheduler)


def anyflow(name: str) -> Parts:
    far = "FAR" in name
    model = (
        denoiser("AnyFlowFARTransformer3DModel", chunk_partition=(1, 2))
        if far
        else denoiser("AnyFlowTransformer3DModel")
    )
    return around(model, scheduler=diffusers.FlowMapEulerDiscreteScheduler())


_FIVE = SHORT | {"num_frames": 5}
_VIDEO = {"video": clip(5, 32, 32)}
_WHOLE_TEXT = {"max_sequence_length": 512}  # The attention takes all but the last 512 tokens as the picture's.

SETUPS = (
    family(wan, SHORT | _VIDEO, WanVideoToVideoPipeline={"strength": 1.0}, LucyEditPipeline={"num_frames": 5})
    | family(vace, _FIVE, WanVACEPipeline=_VIDEO | {"mask": [mask(32, 32)] * 5})
    | family(
        animate,
        EDIT | _WHOLE_TEXT,
        WanAnimatePipeline={"pose_video": clip(5, 32, 32), "face_video": clip(5, 16, 16), "segment_frame_length": 5},
    )
    | family(chrono_edit, _FIVE, ChronoEditPipeline=EDIT | _WHOLE_TEXT)
    | family(
        skyreels,
        _FIVE,
        SkyReelsV2Pipeline={},
        SkyReelsV2ImageToVideoPipeline=EDIT | _WHOLE_TEXT,
        SkyReelsV2DiffusionForcingPipeline={},
        SkyReelsV2DiffusionForcingImageToVideoPipeline=EDIT,
        SkyReelsV2DiffusionForcingVideoToVideoPipeline=_VIDEO
        | {"num_frames": 9, "base_num_frames": 9, "overlap_history": 5},
    )
    | family(
        helios,
        SHORT | {"num_frames": 33},
        HeliosPipeline={},
        HeliosPyramidPipeline={
            "height": 64,
            "width": 64,
            "num_inference_steps": None,
            "pyramid_num_inference_steps_list": [2, 2, 2],
        },
    )
    | family(anyflow, _FIVE, AnyFlowPipeline={}, AnyFlowFARPipeline={"num_frames": 9})
)
