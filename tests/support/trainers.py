"""Small trainers that are written for one process a sample. `add_lines(accelerator, model)` stands for seqpar's lines.

Each keeps the habits of one public trainer that decide whether a run over replicas is the same run. Each returns the
losses and the learning rates that this rank saw.
"""

import contextlib
import math
import os
import random
from unittest import mock

import accelerate
import torch
import torch.distributed as dist
from accelerate.utils import set_seed
from PIL import Image
from torch.optim.lr_scheduler import ConstantLR, LinearLR
from torch.utils.data import DataLoader

import seqpar
from tests.support import models
from tests.support.ranks import torchruns_variables


@contextlib.contextmanager
def fresh_accelerate(launched=True, **variables):
    """Without `launched`, Accelerate takes this process to be the only one."""
    given = torchruns_variables() | {"ACCELERATE_USE_CPU": "true"} if launched else {}
    try:
        with mock.patch.dict(os.environ, given | variables):
            yield
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()


def no_lines(accelerator, model):
    return contextlib.nullcontext


def seqpars_lines(accelerator, model):
    """Two ranks make a replica. Return what a validation runs in."""
    return seqpar.parallelize(model, seqpar.init(dp=dist.get_world_size() // 2, accelerator=accelerator)).paused


def clips(count):
    return list(torch.randn(count, 40, 4, generator=torch.Generator().manual_seed(0)))


def flow_loss(model, clean):
    noise, sigma = torch.randn_like(clean), (torch.rand(()) + random.random()) / 2
    return (model(torch.lerp(clean, noise, sigma))[0] - (noise - clean)).square().mean()


def like_diffusers(add_lines, folder, resume=False):
    """It scales its schedule by the processes, accumulates, and saves and validates on the main process alone."""
    accelerator, model, seen = accelerate.Accelerator(gradient_accumulation_steps=2), models.HandWritten(), []
    set_seed(int(resume))
    paused = add_lines(accelerator, model)
    optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    schedule = LinearLR(optimiser, 1.0, 0.0, total_iters=8 * accelerator.num_processes)
    loader = DataLoader(clips(8), shuffle=True, collate_fn=lambda x: torch.stack(x) + 0.1 * torch.randn(()))
    model, optimiser, loader, schedule = accelerator.prepare(model, optimiser, loader, schedule)
    if resume:
        accelerator.load_state(folder)
    for epoch in range(resume, 2):
        for clean in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := flow_loss(model, clean))
                optimiser.step()
                optimiser.zero_grad()
                schedule.step()
            seen += [loss.item(), schedule.get_last_lr()[0]]
        if accelerator.is_main_process and epoch == 0:
            accelerator.save_state(folder)
            with torch.no_grad(), paused():
                flow_loss(accelerator.unwrap_model(model), clean)
    accelerator.wait_for_everyone()
    return seen


def like_diffsynth(add_lines, folder, resume=False):
    """Its batches are images, and only the first rank of a replica has the seed. Its schedule is not scaled."""
    accelerator, model, seen = accelerate.Accelerator(), models.HandWritten(), []
    is_first = add_lines is no_lines or dist.get_rank() % 2 == 0
    set_seed(0 if is_first else 1)
    add_lines(accelerator, model)
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    images = [{"image": Image.new("L", (4, 40), shade)} for shade in range(0, 240, 20)]
    loader = DataLoader(images, shuffle=True, collate_fn=lambda x: x[0])
    model, optimiser, loader, schedule = accelerator.prepare(model, optimiser, loader, ConstantLR(optimiser))
    for batch in loader:
        accelerator.backward(loss := flow_loss(model, torch.full((1, 40, 4), batch["image"].getpixel((0, 0)) / 255)))
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        seen += [loss.item(), schedule.get_last_lr()[0]]
    return seen


def like_musubi(add_lines, folder, resume=False):
    """It counts its steps from the processes, and averages by hand the gradients of an adapter outside the model.

    Its data set has shuffled itself before the accelerator exists, with a seed that differs on a replica's second rank.
    Every process samples with a prompt of its own.
    """
    data, seen = clips(8), []
    random.Random(add_lines is not no_lines and dist.get_rank() % 2).shuffle(data)
    set_seed(0)
    accelerator, model, adapter = accelerate.Accelerator(), models.HandWritten(), torch.nn.Linear(24, 24)
    paused = add_lines(accelerator, model.requires_grad_(False))
    frozen = model.layers[0].out.forward
    model.layers[0].out.forward = lambda x: frozen(x) + adapter(x)
    optimiser, loader = torch.optim.SGD(adapter.parameters(), 0.05), DataLoader(data, shuffle=True)
    steps = 2 * math.ceil(len(loader) / accelerator.num_processes)
    network, optimiser, loader = accelerator.prepare(adapter, optimiser, loader)
    if resume:
        accelerator.load_state(folder)
    while len(seen) < steps:
        for clean in loader:
            accelerator.backward(loss := flow_loss(model, clean))
            for parameter in network.parameters():
                parameter.grad = accelerator.reduce(parameter.grad, reduction="mean")
            optimiser.step()
            optimiser.zero_grad()
            seen.append(loss.item())
        with accelerate.PartialState().split_between_processes(data[:4]) as prompts, torch.no_grad(), paused():
            model(torch.stack(prompts))
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return seen
