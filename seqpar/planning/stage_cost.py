"""The seconds of a request's stages before and after the denoising."""

from ..wan.vae.chunk_cost import Work
from .deployment import Deployment, Workload
from .gpus import UNPINNED_LINK

_PROMPT_TOKENS = 512
_TEXT_LAUNCH_SECONDS = 0.04  # a text encoder's thousand small kernels wait for Python
_EXCHANGE_SECONDS = {True: 40e-6, False: 150e-6}  # of a VAE's edge rows, with NVLink and without
# x264 took 3.6 CPU seconds for 81 frames of 720p, which a host is taken to spread over 8 cores.
_ENCODED_PIXELS_PER_SECOND = 8 * 81 * 720 * 1280 / 3.6
_FRAMES_IN_THE_ENCODER = 16  # that x264 holds back to look ahead, and so encodes only at the end


def text_seconds(deployment: Deployment, is_offloaded: bool) -> float:
    """Of one new prompt. The negative prompt's embedding is kept from one request to the next."""
    gpu, size = deployment.cluster.gpu, deployment.model.text_encoder_bytes
    fetching = size / (UNPINNED_LINK if is_offloaded else gpu.bandwidth)
    return _TEXT_LAUNCH_SECONDS + fetching + size * _PROMPT_TOKENS / gpu.matmul


def vae_seconds(deployment: Deployment, work: Work, itemsize: int) -> float:
    gpu = deployment.cluster.gpu
    waiting = work.exchanges * _EXCHANGE_SECONDS[gpu.nvlink]
    return work.flop / gpu.convolution_rate(itemsize) + work.moved_bytes / gpu.bandwidth + waiting


def file_seconds(deployment: Deployment, workload: Workload, last_band_seconds: float) -> float:
    """From the end of the decoding until the file is closed. Frames are finished during the decoder's last band."""
    frame = workload.height * workload.width / _ENCODED_PIXELS_PER_SECOND
    head_start = last_band_seconds if deployment.model.streams_frames else 0
    return max(workload.frames * frame - head_start, min(workload.frames, _FRAMES_IN_THE_ENCODER) * frame)
