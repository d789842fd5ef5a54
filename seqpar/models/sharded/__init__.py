"""A tensor subclass that reports its full shape but holds only this rank's tokens, much like DTensor.

An operator that is known to treat tokens independently runs on the local shard. Any other operator gathers its inputs
first, so an unknown operator costs time but never correctness.
"""

from . import dispatch  # noqa: F401 (registers itself as the tensor's dispatcher)
