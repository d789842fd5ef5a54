"""Fine-tune a LoRA on Wan's transformer, sequence-parallel, with checkpointing and sharded weights.

    torchrun --nproc-per-node 4 examples/lora_finetune.py

It teaches the built-in model one fixed clip of noise; put your own latents and prompt embeddings in its place.
"""

from importlib.resources import files

import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import seqpar

mesh = seqpar.init()
torch.manual_seed(0)  # the ranks of a replica share weights, data and noise
model = WanTransformer3DModel.from_pretrained(str(files("seqpar.generate") / "tiny_wan"), subfolder="transformer")
model.requires_grad_(False).add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v"]))

seqpar.parallelize(model, mesh)
model.enable_gradient_checkpointing()
ranks = init_device_mesh(mesh.device.type, (mesh.size,))
for module in (*model.blocks, model):
    fully_shard(module, mesh=ranks)

trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
optimiser = torch.optim.AdamW(trained.values(), lr=1e-2)
(clean, noise), text = torch.randn(2, 1, 4, 5, 10, 10).to(mesh.device), torch.randn(1, 16, 32).to(mesh.device)
for step in range(8):
    velocity = model(torch.lerp(clean, noise, 0.8), torch.tensor([800.0], device=mesh.device), text).sample
    loss = (velocity - (noise - clean)).square().mean()  # the same on every rank
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    if mesh.rank == 0:
        print(f"step {step}: loss {loss:.4f}")

weights = {f"transformer.{name.replace('.default', '')}": x.full_tensor().cpu() for name, x in trained.items()}
if mesh.rank == 0:
    save_file(weights, "lora.safetensors")  # for `seqpar generate --lora-path`
