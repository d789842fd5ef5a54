def install():
    import triton

    from tests.gpusim import device

    device._patch_triton(triton)
