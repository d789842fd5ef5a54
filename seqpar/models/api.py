"""`seqpar.parallelize`, and the handle that it returns."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from seqpar_kernels import contract
from seqpar_kernels.errors import UsageError
from seqpar_kernels.selection import requested

from ..comm.agreement import share
from ..families.wan.fusion import FusedNorms, check_triton
from ..families.wan.sparse import Loss, Sparse, Sparsifier
from ..families.wan.vae.parallel import WrappedVae, is_wan_vae
from ..mesh import Mesh, check_mesh
from ..schedulers.api import check_wire
from . import diffusers_glue, swap, verify
from .guidance import Guidance
from .plan import Plan
from .wrapped import Settings, WrappedModel

_Part = WrappedModel | WrappedVae | FusedNorms


class Handle:
    """What `parallelize` did to a model or a pipeline."""

    def __init__(
        self, target: Any, mesh: Mesh, parts: list[_Part], guidance: Guidance | None, sparse: Sparsifier | None = None
    ) -> None:
        self._sparse = sparse
        self._target, self._mesh, self._parts, self._guidance = target, mesh, parts, guidance
        for part in parts:
            part.attach()
        if guidance is not None:
            swap.attach(target, guidance)

    def remove(self) -> None:
        """Make the model exactly what it was. A second call does nothing."""
        for part in self._parts:
            part.detach()
        if self._guidance is not None:
            swap.detach(self._target)
        self._parts, self._guidance = [], None

    def explain(self) -> str:
        """Print how each model's last call ran: the share of its work on shards, and where it gathered."""
        if not self._parts:
            raise UsageError("explain: this handle has been removed")
        text = "\n".join(part.explain() for part in self._parts if isinstance(part, WrappedModel))
        if self._sparse is not None:
            text += f"\n{self.sparse_loss() or 'sparse attention has not yet applied'}"
        print(text := text or "a VAE runs on bands of rows, and gathers its result")
        return text

    def sparse_loss(self, reset: bool = False) -> Loss | None:
        """What `sparse` has been measured to lose on this rank's calls; None before the first that it applied to."""
        return self._sparse.loss(reset) if self._sparse else None

    def verify(self, *args: Any, **kwargs: Any) -> verify.Report:
        """Make this call over the mesh, then on each device alone, and compare. All ranks get the same report.

        Of a pipeline, each call of a model is compared on the same inputs, and then the result. TF32 is off meanwhile.
        """
        if not self._parts:
            raise UsageError("verify: this handle has been removed")
        dtypes = {parameter.dtype for part in self._parts for parameter in part.model.parameters()}
        if torch.is_autocast_enabled(self._mesh.device.type):
            dtypes.add(torch.get_autocast_dtype(self._mesh.device.type))
        results, replay = [], verify.Replay(dtypes)
        models = [part for part in self._parts if isinstance(part, WrappedModel)]
        try:
            for model in models:
                model.replay = None if isinstance(self._target, nn.Module) else replay
            for parallel in (True, False):
                for part in self._parts:
                    part.enabled = parallel
                    if (hooks := vars(part.model).get("_diffusers_hook")) is not None:
                        hooks.reset_stateful_hooks()  # step caches
                with torch.no_grad(), verify.without_tf32(), verify.same_noise((args, kwargs), self._mesh.device):
                    results.append(self._target(*args, **kwargs))
        finally:
            for part in self._parts:
                part.enabled = True
            for model in models:
                model.replay = None
        report = verify.worst([verify.compare(results[0], results[1], dtypes), *replay.reports()])
        reports = share(self._mesh.groups.replica, [report.ok, report.max_abs_error])
        return verify.worst(verify.Report(*fields) for fields in reports)


def parallelize(
    pipeline_or_module: Any,
    mesh: Mesh,
    plan: Plan | None = None,
    backend: str = "auto",
    *,
    wire: str | None = None,
    fuse_norms: bool | None = None,
    follow: bool | None = None,
    sparse: Sparse | None = None,
) -> Handle:
    """Spread a model over `mesh`, in place. It goes on taking and returning whole tensors, the same on every rank.

    Of a diffusers pipeline, this wraps every transformer (or the UNet), and Wan's VAE.
    plan: a plan of your own, which is trusted. With none, the tokens are followed, which is exact for any model.
    follow: by default a stock model with a built-in plan runs by that, for less host time. True always follows;
        False spreads attention alone.
    wire: "fp8" halves attention's traffic. Lossy, and for inference only.
    fuse_norms: run Wan's norms, RoPE and modulation in Triton kernels; by default, for stock Wan on a GPU.
    sparse: a `seqpar.Sparse`, for Wan's self-attention. Lossy, and for inference only.
    """
    target = pipeline_or_module
    check_mesh(mesh)
    requested(backend)
    check_wire(wire)
    if not (plan is None or isinstance(plan, Plan)):
        raise UsageError(f"plan must be a seqpar.Plan or None, got {contract.show(plan)}")
    if not (follow is None or isinstance(follow, bool)):
        raise UsageError(f"follow must be True, False or None, got {contract.show(follow)}")
    if follow and plan is not None:
        raise UsageError("follow=True and a plan exclude each other")
    if follow is False and plan is None and wire:
        raise UsageError(f"wire={wire!r} does not apply to attention-only, which follow=False asks for")
    if isinstance(target, nn.Module):
        if mesh.cfg > 1:
            raise UsageError("cfg=2 needs a pipeline, which makes the two guidance passes; for a module use cfg=1")
        modules = [_unwrapped(target)]
    else:
        modules = _components(target)
    for module in modules:
        if any(swap.is_attached(x) for x in module.modules()):
            raise UsageError(f"{type(module).__name__} is already parallelized; call remove() on its handle first")

    guidance = Guidance(mesh) if mesh.cfg > 1 else None
    sparsifier = None if sparse is None else _sparsifier(sparse, target, modules, mesh)
    parts: list[_Part] = []
    for module in modules:
        if not is_wan_vae(module):
            parts.append(WrappedModel(module, mesh, Settings(plan, follow, backend, wire, sparsifier), guidance))
            if fuse_norms or (fuse_norms is None and _fuses_by_default(module, mesh.device)):
                parts.append(FusedNorms(module))
        elif len(modules) == 1 and (plan or wire or fuse_norms or backend != "auto"):
            raise UsageError("plan, backend, wire and fuse_norms do not apply to a VAE")
        else:
            parts.append(WrappedVae(module, mesh.groups.replica))
    return Handle(target, mesh, parts, guidance, sparsifier)


def _sparsifier(sparse: Sparse, target: Any, modules: list[nn.Module], mesh: Mesh) -> Sparsifier:
    if not isinstance(sparse, Sparse):
        raise UsageError(f"sparse must be a seqpar.Sparse or None, got {contract.show(sparse)}")
    for module in [module for module in modules if not is_wan_vae(module)] or modules:
        if not diffusers_glue.is_wan(module):
            raise UsageError(f"sparse is for Wan's transformer, not {type(module).__name__}")
    return Sparsifier(sparse, mesh, None if isinstance(target, nn.Module) else target)


def _fuses_by_default(model: nn.Module, device: torch.device) -> bool:
    if contract.placement(device)[0] != "cuda" or not diffusers_glue.is_stock_wan(model):
        return False
    try:
        check_triton("fuse_norms")
    except UsageError:
        return False
    return True


def _components(pipeline: Any) -> list[nn.Module]:
    components = getattr(pipeline, "components", None)
    modules = {name: _unwrapped(x) for name, x in (components or {}).items() if isinstance(x, nn.Module)}
    denoisers = [module for name, module in modules.items() if "transformer" in name or name == "unet"]
    if not denoisers:
        raise UsageError(
            f"pipeline_or_module must be a module, or a pipeline with a transformer, got {type(pipeline).__name__}"
        )
    return list(dict.fromkeys([*denoisers, *filter(is_wan_vae, modules.values())]))


def _unwrapped(module: Any) -> nn.Module:
    """The model inside DDP, torch.compile, a checkpoint wrapper or PEFT."""
    if isinstance(module, DistributedDataParallel):
        return _unwrapped(module.module)
    for name in ("_orig_mod", "_checkpoint_wrapped_module"):
        if name in module._modules:
            return _unwrapped(module._modules[name])
    return _unwrapped(module.get_base_model()) if hasattr(type(module), "get_base_model") else module
