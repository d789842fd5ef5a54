"""The built-in backends, one file each. Importing them imports no kernel library."""

from . import cudnn, fa2, fa3, fa4, reference, sage, sdpa, triton, triton_int8, vllm

# The order in which `auto` tries them, which docs/backends.md explains. It never picks the lossy ones.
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
        triton_int8.BACKEND,
        sage.BACKEND,
    )
}
