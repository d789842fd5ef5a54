"""Every set-up by its pipeline's class name, and the pipelines that have none."""

from . import flux, images, modular, sound, videos, wan
from .setups import Setup

SETUPS: dict[str, Setup] = flux.SETUPS | images.SETUPS | wan.SETUPS | videos.SETUPS | sound.SETUPS | modular.SETUPS

NOT_BUILT: dict[str, str] = {}
