"""The built-in backends, one file each. Importing them imports no kernel library."""

from . import cudnn, fa2, fa3, fa4, reference, sdpa, triton, vllm

# The order in which `auto` tries them, which docs/backends.md explains.
BUILT_IN = {
    backend.name: backend
    for backend in (
        fa3.BACKEND,
        fa4.BACKEND,
        vllm.FA3,
        fa3.HUB,
        cudnn.BACKEND,
        fa2.BACKEND,
        vllm.FA2,
        triton.BACKEND,
        sdpa.BACKEND,
        reference.BACKEND,
    )
}
