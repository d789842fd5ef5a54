"""comfy-kitchen on the simulated GPU: its plain torch backend takes the place of its compiled kernels."""

import sys


def install():
    registry = sys.modules["comfy_kitchen.registry"].registry
    plain = {"int8_linear": registry.get_constraints("eager", "int8_linear")}
    registry.register("cuda", sys.modules["comfy_kitchen.backends.eager"], plain)
