"""Run by test_vae_bands.py, under torchrun: the built-in VAE on GPUs, beside diffusers and the cost model."""

import diffusers
import torch

import seqpar
from seqpar.families.wan.checkpoints import BUILT_IN
from seqpar.wan.vae.cost import peak_bytes
from seqpar.wan.vae.parallel import WrappedVae

FRAMES, HEIGHT, WIDTH = 9, 200, 96  # 25 latent rows, which two ranks share unevenly


def measured(job):
    """The job's result on the host, and its peak memory. It must leave nothing on the GPU."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = job()
    assert torch.cuda.memory_allocated() == before
    return result, torch.cuda.max_memory_allocated() - before


@torch.no_grad()
def main(mesh):
    comm, generator = mesh.groups.replica, torch.Generator().manual_seed(0)
    vae = diffusers.AutoencoderKLWan.from_pretrained(BUILT_IN, subfolder="vae").to(mesh.device)
    video = torch.rand(1, 3, FRAMES, HEIGHT, WIDTH, generator=generator) * 2 - 1
    latents = torch.randn(1, 4, 3, HEIGHT // 8, WIDTH // 8, generator=generator)
    mean, std = (torch.tensor(x).view(1, -1, 1, 1, 1) for x in (vae.config.latents_mean, vae.config.latents_std))

    def encode():
        return vae.encode(video.to(mesh.device)).latent_dist.mean.cpu()

    with_tf32 = encode()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        encoded = encode()
        decoded = (vae.decode((latents * std + mean).to(mesh.device)).sample[0].cpu().permute(1, 2, 3, 0) + 1) * 127.5
    wrapped = WrappedVae(vae, comm)
    wrapped.attach()
    if comm.size == 1:  # the same kernels on the same layout
        assert torch.equal(encode(), with_tf32)
    for bands in (1, 3):
        wrapped.encode_bands = wrapped.decode_bands = bands
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            found, encode_peak = measured(encode)
            frames, decode_peak = measured(lambda: wrapped.decode_frames(latents))
        torch.testing.assert_close(found, encoded, atol=1e-4, rtol=0)
        if comm.rank == 0:
            torch.testing.assert_close(frames.float(), decoded, atol=0.51, rtol=0)
        for stage, peak in (("encode", encode_peak), ("decode", decode_peak)):
            modelled = peak_bytes(vae.config, stage, FRAMES, HEIGHT, WIDTH, comm.size, bands)
            print(f"measured over modelled: {stage} {bands} {peak / modelled:.3f}\n", end="", flush=True)


if __name__ == "__main__":
    main(seqpar.init())
