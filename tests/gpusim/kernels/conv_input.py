"""The interpreter's time goes by the number of programs, so each program of the VAE's kernel takes more pixels."""

import sys


def install():
    sys.modules["seqpar_kernels.triton_ops.conv_input"].VALUES_PER_PROGRAM = 2**15
