"""Train the small Wan2.2 pipeline that `seqpar generate` runs by default, on clips of moving shapes.

    torchrun --nproc-per-node 2 examples/train_tiny_wan.py --output seqpar/generate/tiny_wan

The transformer is trained sequence-parallel, through seqpar's backward pass; the VAE is trained data-parallel.
"""

import argparse
import copy
import itertools
import math

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

import seqpar

COLOURS = {
    "red": (1, -0.8, -0.8),
    "green": (-0.8, 0.9, -0.8),
    "blue": (-0.8, -0.6, 1),
    "yellow": (1, 0.9, -0.8),
}
SHAPES = ("circle", "square")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
SCENES = list(itertools.product(COLOURS, SHAPES, DIRECTIONS))
SIZE, FRAMES, CHANNELS, BOUNDARY = 80, 17, 4, 0.75
TEXT_TOKENS, PADDED_TOKENS = 12, 512


def draw(scene: int) -> torch.Tensor:
    """A clip of (3, frames, height, width) in [-1, 1]."""
    colour, shape, direction = SCENES[scene]
    step = torch.tensor(DIRECTIONS[direction], dtype=torch.float32)
    middle = SIZE / 2 + (torch.rand(2) * 2 - 1) * (20 - 16 * step.abs())
    centres = middle + torch.linspace(-20, 20, FRAMES)[:, None] * step
    dx, dy = (torch.arange(SIZE) + 0.5 - centres[:, axis, None] for axis in (0, 1))
    dx, dy = dx[:, None, :].abs(), dy[:, :, None].abs()
    distance = torch.hypot(dx, dy) - 13 if shape == "circle" else torch.maximum(dx, dy) - 11
    return torch.lerp(
        torch.tensor(-0.9), torch.tensor(COLOURS[colour]).view(3, 1, 1, 1), (0.5 - distance / 2).clamp(0, 1)
    )


def build() -> WanPipeline:
    words = ["<pad>", "</s>", "<unk>", "a", "moving", *COLOURS, *SHAPES, *DIRECTIONS]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    text = UMT5Config(vocab_size=len(words), d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2, dropout_rate=0.0)
    vae = AutoencoderKLWan(
        base_dim=12, z_dim=CHANNELS, dim_mult=[1, 2, 2], num_res_blocks=1, temperal_downsample=[True, True],
        is_residual=True, patch_size=2, in_channels=12, out_channels=12,
        latents_mean=[0.0] * CHANNELS, latents_std=[1.0] * CHANNELS,
    )  # fmt: skip
    transformer = WanTransformer3DModel(
        num_attention_heads=4, attention_head_dim=16, in_channels=CHANNELS, out_channels=CHANNELS,
        text_dim=32, freq_dim=64, ffn_dim=192, num_layers=4,
    )  # fmt: skip
    return WanPipeline(
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"),
        UMT5EncoderModel(text),
        vae,
        UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
        transformer,
        boundary_ratio=BOUNDARY,  # two experts, as in A14B
        expand_timesteps=True,  # a timestep a token, as in TI2V-5B, so that it takes an image too
    )


def optimise(name: str, parameters: list[torch.Tensor], loss_of_step, steps: int, rate: float, rank: int) -> None:
    optimiser = torch.optim.AdamW(parameters, rate, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda n: min((n + 1) / 50, 1.0, 2 * (1 - n / steps)))
    for step in range(steps):
        loss = loss_of_step()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if rank == 0 and (step % 100 == 0 or step + 1 == steps):
            print(f"{name} step {step}: loss {loss:.4f}", flush=True)


def crops() -> torch.Tensor:
    def crop() -> torch.Tensor:
        clip, start = draw(int(torch.randint(len(SCENES), ()))), int(torch.randint(FRAMES - 8, ()))
        top, left = torch.randint(8, SIZE - 39, (2,)).tolist()
        return clip[:, start : start + 9, top : top + 32, left : left + 32]

    return torch.stack([crop() for _ in range(4)])


def train_vae(vae: AutoencoderKLWan, mesh: seqpar.Mesh, batch, steps: int, rate: float) -> None:
    def step() -> float:
        clips = batch()
        latents = vae.encode(clips).latent_dist.mode()
        decoded = vae.decode(latents + 0.1 * torch.randn_like(latents)).sample  # the transformer will not be exact
        loss = F.smooth_l1_loss(decoded, clips, beta=0.2) + 0.003 * latents.square().mean()
        loss.backward()
        grads = [p.grad for p in vae.parameters() if p.grad is not None]
        mean = mesh.gather(torch.cat([g.flatten() for g in grads])[None], 0, [1] * mesh.size).mean(0)
        for grad, value in zip(grads, mean.split([g.numel() for g in grads])):
            grad.copy_(value.view_as(grad))
        return loss.item()

    optimise("VAE", list(vae.parameters()), step, steps, rate, mesh.rank)


def finish_decoder(vae: AutoencoderKLWan, mesh: seqpar.Mesh, steps: int) -> None:
    """Crops are cheap but never show a wide empty area, where the decoder would paint ghosts. The latents stay."""
    torch.manual_seed(100 + mesh.rank)
    vae.encoder.requires_grad_(False)
    vae.quant_conv.requires_grad_(False)
    train_vae(vae, mesh, lambda: draw(int(torch.randint(len(SCENES), ())))[None], steps, 1e-3)


@torch.no_grad()
def encode_clips(vae: AutoencoderKLWan, mesh: seqpar.Mesh, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    scenes = torch.arange(count) % len(SCENES)
    clips = (draw(int(scene))[None] for scene in mesh.shard(scenes, 0))
    latents = mesh.gather(torch.cat([vae.encode(clip).latent_dist.mode() for clip in clips]), 0)
    mean, std = latents.mean((0, 2, 3, 4), keepdim=True), latents.std((0, 2, 3, 4), keepdim=True)
    vae.register_to_config(latents_mean=mean.flatten().tolist(), latents_std=std.flatten().tolist())
    return (latents - mean) / std, scenes


def count_padding(_, args):
    """The pipeline pads prompts with zeros to 512 tokens. Weighting one such token has the same effect, cheaply."""
    bias = torch.zeros(1, 1, 1, TEXT_TOKENS)
    bias[..., -1] = math.log(PADDED_TOKENS - TEXT_TOKENS + 1)
    return args[0], args[1], bias, args[3]


def train_expert(pipe, model, mesh, latents, scenes, sigmas: tuple[float, float], steps: int, rate: float) -> None:
    prompts = [f"a {colour} {shape} moving {direction}" for colour, shape, direction in SCENES]
    with torch.no_grad():
        texts = pipe.encode_prompt([*prompts, ""], do_classifier_free_guidance=False, max_sequence_length=TEXT_TOKENS)[
            0
        ]
    hooks = [block.attn2.register_forward_pre_hook(count_padding) for block in model.blocks]
    handle = seqpar.parallelize(model, mesh)

    def step() -> float:
        batch = torch.randint(len(latents), (24,))
        clean, noise = latents[batch], torch.randn_like(latents[batch])
        text = texts[torch.where(torch.rand(len(batch)) < 0.1, len(prompts), scenes[batch])]  # some unprompted
        sigma = sigmas[0] + (sigmas[1] - sigmas[0]) * torch.rand(len(batch), 1, 1, 1, 1).sqrt()
        timestep, noisy = 1000 * sigma.flatten(), torch.ones_like(clean[:, :1])
        if torch.rand(()) < 0.25:  # image-to-video: the first frame is given
            noisy[:, :, 0] = 0
            timestep = timestep[:, None] * noisy[:, 0, :, ::2, ::2].flatten(1)
        velocity = model(torch.lerp(clean, noise, sigma * noisy), timestep, text).sample
        loss = ((velocity - (noise - clean)) * noisy).square().mean()
        loss.backward()  # every rank now holds the one-device gradients
        return loss.item()

    optimise(f"transformer, sigma {sigmas}", list(model.parameters()), step, steps, rate, mesh.rank)
    handle.remove()
    for hook in hooks:
        hook.remove()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", required=True)
    parser.add_argument("--vae-steps", type=int, default=1500, help="on crops; a sixth more on whole clips")
    parser.add_argument("--steps", type=int, default=3000, help="shared by the experts; each gets a fifth more")
    parser.add_argument("--clips", type=int, default=640)
    args = parser.parse_args()

    mesh = seqpar.init()
    torch.manual_seed(0)
    pipe = build()
    torch.manual_seed(1 + mesh.rank)  # each rank its own clips
    train_vae(pipe.vae, mesh, crops, args.vae_steps, 3e-3)
    data = encode_clips(pipe.vae, mesh, args.clips)

    torch.manual_seed(0)  # from here on, every rank the same batches
    train_expert(pipe, pipe.transformer, mesh, *data, (0, 1), args.steps, 3e-3)
    pipe.register_modules(transformer_2=copy.deepcopy(pipe.transformer))
    for expert, sigmas in ((pipe.transformer, (BOUNDARY, 1)), (pipe.transformer_2, (0, BOUNDARY))):
        train_expert(pipe, expert, mesh, *data, sigmas, max(args.steps // 5, 1), 1e-3)
    finish_decoder(pipe.vae, mesh, max(args.vae_steps // 6, 1))

    if mesh.rank == 0:
        for module in (pipe.text_encoder, pipe.vae, pipe.transformer, pipe.transformer_2):
            module.half()  # half the size on disk
        pipe.save_pretrained(args.output)


if __name__ == "__main__":
    main()
