"""Every set-up by its pipeline's class name, and the pipelines that have none."""

from . import modular, sound
from .setups import Setup

SETUPS: dict[str, Setup] = sound.SETUPS | modular.SETUPS

NOT_BUILT: dict[str, str] = {}
