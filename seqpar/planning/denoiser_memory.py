"""The memory that the denoisers take under each placement of their weights."""

from ..weights.placement import WeightPlacement
from ..weights.streaming import BLOCK_BUFFERS
from .deployment import Deployment, Workload


def idle_weight_bytes(deployment: Deployment, placement: WeightPlacement) -> int:
    """The weights that stay on the GPU while the other stages run."""
    model = deployment.model
    block = {"resident": deployment.block_bytes, "sharded": deployment.slice_bytes}.get(placement, 0)
    return model.fixed_bytes + model.experts * model.layers * block


def host_weight_bytes(deployment: Deployment, placement: WeightPlacement) -> int:
    """The weights that all the ranks of one node keep in host memory."""
    blocks = deployment.model.experts * deployment.model.layers if placement in ("parked", "streamed") else 0
    return blocks * deployment.slice_bytes * deployment.cluster.per_node


def working_bytes(deployment: Deployment, placement: WeightPlacement, workload: Workload) -> int:
    """What denoising adds to the idle weights: room for whole blocks, the pipeline's latents, and activations."""
    model, quantization = deployment.model, deployment.quantization
    slots = {"resident": 0, "parked": model.layers}.get(placement, BLOCK_BUFFERS)
    above_average = model.block_bytes(quantization, largest=True) - model.block_bytes(quantization)
    slot = deployment.slice_bytes * deployment.cluster.gpus + above_average
    return slots * slot + model.pipeline_bytes(workload) + model.activation_bytes(deployment, workload)
