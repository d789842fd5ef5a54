"""Run by every Python that the tests start: at its default pace, the collector takes a third of diffusers' import."""

import gc

gc.set_threshold(50_000)
