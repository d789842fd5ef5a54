"""Give a model the gradient of the mean of the ranks' losses.

Inside a model, the gradient of a full tensor must be the same on every rank, since each rank keeps only its own tokens
of it. A loss may differ between the ranks, so the gradient is averaged wherever a tensor leaves the model.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.fused.operators import OUTSIDE_CUDA_GRAPHS

from ... import torch_private
from ...comm import Comm
from ...comm.agreement import RankReport, require_agreement
from .. import fingerprint
from . import collectives
from .tensor import ShardedTensor

_AVERAGED = "seqpar.averaged"
_SAME_OUTPUTS = "The ranks' losses may differ, but each must use the same outputs of the model"


def average_gradient(x: Tensor, comm_key: int) -> None:
    """Average the gradient of the full tensor `x` over the ranks, before it flows back into what made `x`."""
    if isinstance(x, ShardedTensor) or Comm.find(comm_key).size == 1:
        return
    if not torch_private.is_tracing():
        _hook_node(x, comm_key)
        return
    _hook_node_when_run(x, comm_key)  # for an input of the graph, whose history exists only when the graph runs
    if x.requires_grad:  # for a tensor that the graph makes
        x.register_hook(functools.partial(_mean, comm_key))


def _hook_node(x: Tensor, comm_key: int) -> None:
    # Editing a view in place takes its own node out of the graph, but not its base's.
    base = torch_private.base_of(x)
    made = x if base.grad_fn is None or isinstance(base, ShardedTensor) else base
    node: Any = made.grad_fn
    if node is not None and (_AVERAGED, made.output_nr) not in node.metadata:
        node.metadata[_AVERAGED, made.output_nr] = True
        # Unlike a hook on the tensor, this does not run if a rank only asks `autograd.grad` for the gradient of `x`.
        node.register_prehook(functools.partial(_average_if_different, Comm.find(comm_key), made.output_nr))


_operator = torch.library.custom_op("seqpar::average_gradient", _hook_node, mutates_args=(), tags=OUTSIDE_CUDA_GRAPHS)
_operator.register_fake(lambda x, comm_key: None)
_hook_node_when_run = torch_private.keep_in_order(_operator)


def _average_if_different(comm: Comm, index: int, grads: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The ranks compare a checksum first, so equal losses cost a few bytes and keep every bit of their gradient."""
    grad = grads[index]

    def report() -> RankReport:
        described = "absent" if grad is None else f"{grad.dtype}{list(grad.shape)}"
        readable = fingerprint.readable_tensors({"gradient": grad})
        return {"the next gradient": described}, fingerprint.checksums(list(readable.values()))

    checksums = require_agreement(comm, "the backward pass", report, _SAME_OUTPUTS)
    if all(found == checksums[0] for found in checksums):
        return None
    return *grads[:index], _mean(comm.key, grad), *grads[index + 1 :]


def _mean(comm_key: int, grad: Tensor | None) -> Tensor | None:
    if grad is None or isinstance(grad, ShardedTensor):
        return grad
    label = collectives.make_label("the mean of the ranks' losses", tuple(map(int, grad.shape)), grad.dtype)
    share = grad.to(torch.promote_types(grad.dtype, torch.float32)) / Comm.find(comm_key).size
    return collectives.all_reduce(share, comm_key, label).to(grad.dtype)


@functools.cache
def declare_to_dynamo() -> None:
    """Make Dynamo put `average_gradient` in its graph untraced. This is not done at import, since it imports Dynamo."""
    torch.compiler.allow_in_graph(average_gradient)
