"""The operators whose CUDA kernels take other arguments, or give other results, than their CPU kernels.

Each is called as `kernel(op, *args, **kwargs)` with CPU tensors. The paths in comments are in torch's source.
"""

from tests.gpusim.kernels import attention, norms, products

KERNELS = attention.KERNELS | norms.KERNELS | products.KERNELS
