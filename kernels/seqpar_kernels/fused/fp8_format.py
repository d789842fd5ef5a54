"""The sizes of the float8 format that tensors are sent in.

A block holds the values' e4m3 codes, padded to a multiple of GROUP, and then one exponent for each GROUP values.
The scales are powers of two, so a ring that forwards a block does not round it again.
"""

GROUP = 64


def fp8_bytes(values: int) -> int:
    """Return the size of a block of this many values. It is a multiple of 16, so that the next block is aligned."""
    size = -(-values // GROUP) * (GROUP + 1)
    return size + -size % 16
