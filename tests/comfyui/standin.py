"""Just enough of ComfyUI's hooks to run the node, since CI cannot install ComfyUI. test_real.py has the real one."""

import asyncio
import copy
import functools
import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from seqpar.comfyui import comfy_entrypoint

OUTER, APPLY, INNER = "outer", "apply_model", "denoiser"
WIDTH, HEADS = 128, 2


class Executor:
    """Each wrapper gets one of these first, and calls it to go on to the next wrapper."""

    def __init__(self, original, class_obj, wrappers, idx=0):
        self.original, self.class_obj, self.wrappers, self.idx = original, class_obj, wrappers, idx

    @classmethod
    def new_class_executor(cls, *parts):
        return cls(*parts)

    def execute(self, *args, **kwargs):
        if self.idx == len(self.wrappers):
            return self.original(*args, **kwargs)
        return self.wrappers[self.idx](self, *args, **kwargs)

    def __call__(self, *args, **kwargs):
        return Executor(self.original, self.class_obj, self.wrappers, self.idx + 1).execute(*args, **kwargs)


def wrapped(kind, original, owner, options):
    return Executor(original, owner, list(options["wrappers"].get(kind, {}).values())).execute


def add_wrapper(kind, key, wrapper, model_options, is_model_options):
    model_options["transformer_options"]["wrappers"].setdefault(kind, {})[key] = wrapper


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, options):
        q, k, v = (y.unflatten(2, (HEADS, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, 2))
        override = options.get("optimized_attention_override")
        attended = attention(q, k, v) if override is None else override(attention, q, k, v)
        return x + self.out(attended.transpose(1, 2).flatten(2))


class Denoiser(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 4)
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x, options):
        return wrapped(INNER, self._forward, self, options)(x, options)

    def _forward(self, x, options):
        x = self.embed(x)
        for block in self.blocks:
            x = options.get("after_block", lambda x: x)(block(x, options))
        return self.head(x) * self.gain


class Patcher:
    """`patches` has a tensor to add to each of some weights. They are added from `pre_run` until `cleanup`."""

    loads = 0

    def __init__(self, device, denoiser=Denoiser, dtype=torch.float32):
        Patcher.loads += 1
        self.cached_patcher_init = functools.partial(Patcher, device, denoiser, dtype)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.model = nn.ModuleDict({"diffusion_model": denoiser().to(dtype)})
        self.load_device, self.dtype = torch.device(device), dtype
        self.patches, self.object_patches, self.wrappers, self.additional_models = {}, {}, {}, {}
        self.injections, self.hook_patches, self.hook_backup, self.weight_wrapper_patches = {}, {}, {}, {}
        self.forced_hooks, self.model_options = None, {"transformer_options": {}}

    def clone(self, model_override=None):
        clone = copy.copy(self)
        vars(clone).update({name: dicts_copied(value) for name, value in vars(self).items()})
        clone.model = self.model if model_override is None else model_override
        return clone

    def get_clone_model_override(self):
        return self.model

    def deepclone_multigpu(self, new_load_device):
        clone = self.clone(self.cached_patcher_init().model)
        clone.load_device = new_load_device
        return clone

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault(kind, {})[key] = wrapper

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.get(kind, {}).pop(key, None)

    def pre_run(self):
        self.backup = {name: self.model.get_parameter(name).data for name in self.patches}
        for name, weight in self.backup.items():
            self.model.get_parameter(name).data = weight + self.patches[name].to(weight)

    def cleanup(self):
        for name, weight in self.backup.items():
            self.model.get_parameter(name).data = weight


def dicts_copied(value):
    return {key: dicts_copied(x) for key, x in value.items()} if type(value) is dict else value


def load_models_gpu(patchers, **_):
    for patcher in patchers:
        patcher.model.to(patcher.load_device)


@torch.inference_mode()
def sample(patcher, steps=2):
    options = dicts_copied(patcher.model_options["transformer_options"] | {"wrappers": patcher.wrappers})
    guider = SimpleNamespace(model_patcher=patcher, conds={}, model_options={"transformer_options": options})

    def run(x):
        load_models_gpu([patcher])
        patcher.pre_run()
        try:
            for _ in range(steps):
                x = x - wrapped(APPLY, patcher.model.diffusion_model, patcher.model, options)(x, dict(options))
            return x
        finally:
            patcher.cleanup()

    noise = torch.randn(1, 101, 4, generator=torch.Generator().manual_seed(1))
    return wrapped(OUTER, run, guider, options)(noise.to(patcher.load_device, patcher.dtype))


def install(monkeypatch):
    """Return the node, as a function of a patcher. Its `shown` has the texts that it has sent to the page."""
    shown = []
    server = SimpleNamespace(instance=SimpleNamespace(send_progress_text=lambda text, _: shown.append(text)))
    kinds = SimpleNamespace(OUTER_SAMPLE=OUTER, APPLY_MODEL=APPLY, DIFFUSION_MODEL=INNER)
    io = SimpleNamespace(ComfyNode=type("ComfyNode", (), {"hidden": SimpleNamespace(unique_id="1")}))
    io.NodeOutput = lambda model: model
    extension = {"WrappersMP": kinds, "WrapperExecutor": Executor, "add_wrapper_with_key": add_wrapper}
    modules = {
        **{name: {} for name in ("comfy", "comfy.ldm", "comfy.ldm.modules", "comfy.ops", "comfy_api")},
        "comfy.patcher_extension": extension,
        "comfy.model_patcher": {"ModelPatcher": Patcher},
        "comfy.model_management": {"load_models_gpu": load_models_gpu},
        "comfy.sampler_helpers": {"estimate_memory": lambda *_: (0, 0)},
        "comfy.ldm.modules.attention": {"attention_pytorch": attention},
        "comfy_api.latest": {"ComfyExtension": object, "io": io},
        "server": {"PromptServer": server},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, type(sys)(name))
        vars(sys.modules[name]).update(members)
    (cls,) = asyncio.run(asyncio.run(comfy_entrypoint()).get_node_list())

    def node(patcher, gpus="all", attention="exact"):
        return cls.execute(patcher, gpus, attention)

    node.shown = shown
    return node


def with_lora(patcher, seed):
    clone, name = patcher.clone(), f"diffusion_model.blocks.{seed % 2}.out.weight"
    clone.patches[name] = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(seed)) / 8
    return clone


def with_options(patcher, **options):
    clone = patcher.clone()
    clone.model_options["transformer_options"] |= options
    return clone
