"""A tiny random instance of each of diffusers' transformer pipelines for images and video, with a quick call to it.

Nothing is downloaded, and a pipeline is built only when it is asked for.
"""

from .catalogue import NOT_BUILT, SETUPS
from .media import clip, mask, picture
from .setups import PROMPT, Setup
from .stock import Made, run_stock, save

__all__ = ["NOT_BUILT", "PROMPT", "SETUPS", "Made", "Setup", "clip", "mask", "picture", "run_stock", "save"]
