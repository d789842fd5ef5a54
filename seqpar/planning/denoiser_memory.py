"""The memory that the denoisers take under each placement of their weights."""

from ..weights.placement import WeightPlacement
from ..weights.streaming import BLOCK_BUFFERS, Residency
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


def slot_bytes(deployment: Deployment) -> int:
    """The room for one whole block that has been gathered."""
    model, quantization = deployment.model, deployment.quantization
    above_average = model.block_bytes(quantization, largest=True) - model.block_bytes(quantization)
    return deployment.slice_bytes * deployment.cluster.gpus + above_average


def least_residency(deployment: Deployment, placement: WeightPlacement) -> Residency:
    """What a placement keeps whole with no memory to spare."""
    layers = deployment.model.layers
    return Residency(layers if placement == "parked" else 0, layers)


def working_bytes(
    deployment: Deployment, placement: WeightPlacement, workload: Workload, residency: Residency | None = None
) -> int:
    """What denoising adds to the idle weights: room for whole blocks, the pipeline's latents, and activations."""
    model = deployment.model
    resident = (residency or least_residency(deployment, placement)).blocks
    slots = 0 if placement == "resident" else resident + min(BLOCK_BUFFERS, max(model.layers - resident, 0))
    return (
        slots * slot_bytes(deployment) + model.pipeline_bytes(workload) + model.activation_bytes(deployment, workload)
    )


def fill_spare_memory(
    deployment: Deployment, placement: WeightPlacement, while_denoising: float, in_other_stages: float
) -> Residency:
    """As many resident blocks as fit in these spare bytes.

    They last from one request to the next if that costs none of the blocks that the running denoiser could have.
    """
    least, model, slot = least_residency(deployment, placement), deployment.model, max(slot_bytes(deployment), 1)
    if placement == "resident" or while_denoising < 0:
        return least
    rotating = min(BLOCK_BUFFERS, model.layers - least.blocks)
    slots = least.blocks + rotating + int(while_denoising // slot)
    blocks = slots if slots >= model.layers else slots - rotating
    lasting = min(blocks, int(in_other_stages // slot), model.experts * model.layers)
    if lasting >= min(blocks, model.layers) > 0:
        return Residency(lasting, model.layers, is_lasting=True)
    return Residency(min(blocks, model.layers), model.layers)
