"""The GPU memory of Wan's transformers, on the rank that has the most tokens. Traces on fake tensors test it."""

from ..weights.fp8 import FP8_CHUNK_TOKENS
from ..weights.placement import WeightPlacement
from ..weights.streaming import BLOCK_BUFFERS
from .deployment import Deployment, Workload
from .model_sizes import TEXT_TOKENS, slice_bytes


def idle_weight_bytes(deployment: Deployment, placement: WeightPlacement) -> int:
    """The weights that stay on the GPU while the other stages run."""
    model = deployment.model
    block = {"resident": deployment.block_bytes, "sharded": deployment.slice_bytes}.get(placement, 0)
    return model.experts * (slice_bytes(model.outer_shapes, 1) + model.layers * block) + model.image_encoder_bytes


def host_weight_bytes(deployment: Deployment, placement: WeightPlacement) -> int:
    """The weights that all the ranks of one node keep in host memory."""
    blocks = deployment.model.experts * deployment.model.layers if placement in ("parked", "streamed") else 0
    return blocks * deployment.slice_bytes * deployment.cluster.per_node


def working_bytes(deployment: Deployment, placement: WeightPlacement, workload: Workload) -> int:
    """What denoising adds to the idle weights: room for whole blocks, the pipeline's latents, and activations."""
    slots = {"resident": 0, "parked": deployment.model.layers}.get(placement, BLOCK_BUFFERS)
    gathered = slots * deployment.slice_bytes * deployment.cluster.gpus
    return gathered + pipeline_bytes(deployment, workload) + activation_bytes(deployment, workload)


def pipeline_bytes(deployment: Deployment, workload: Workload) -> int:
    """What the pipeline holds between calls of a transformer: the prompts, the latents and the solver's history."""
    model = deployment.model
    latents = 16 * model.tokens(workload.frames, workload.height, workload.width)  # float32, 4 positions a token
    return 4 * TEXT_TOKENS * model.text_dim + latents * (model.in_channels + 4 * model.out_channels)


def activation_bytes(deployment: Deployment, workload: Workload) -> int:
    """One call of a transformer. Its peak is in the patch embedding, which sees all tokens, or in a block."""
    model, attention = deployment.model, deployment.attention(workload)
    tokens, own = attention.tokens, attention.lengths[0]
    shard, hidden = 2 * own * model.dim, 2 * own * model.ffn_dim
    inputs = 8 * tokens * (model.in_channels + model.out_channels) + 2 * TEXT_TOKENS * (model.text_dim + model.dim)
    embedding = 2 * tokens * model.dim + shard + 8 * tokens * model.head_dim

    if deployment.fused and not (deployment.fp8 or deployment.lora_bytes):
        feed_forward = 4 * shard + hidden  # its first layer and its GELU are one matmul
    else:
        feed_forward = (3 if deployment.fused else 6) * shard + 2 * hidden
    if deployment.fp8_matmuls:  # torchao quantises a layer's input through three float32 copies
        feed_forward = max(feed_forward, 4 * shard + hidden + 13 * min(own, FP8_CHUNK_TOKENS) * model.ffn_dim)
    elif deployment.fp8:  # without an fp8 matmul, it expands each weight through two float32 copies
        feed_forward = max(feed_forward, 3 * shard + hidden + 10 * model.dim * model.ffn_dim)
    self_attention = 6 * shard + attention.buffer_bytes()
    if not deployment.fused or model.image_dim:
        self_attention = max(self_attention, 11 * shard)  # diffusers' own code computes in float32 copies
    modulation = 19 * shard if model.per_token_timesteps else 0  # six vectors a token, in bfloat16 and in float32
    # The cache keeps two residuals for each expert and guidance pass, and makes two more to compare them.
    passes = 2 // deployment.cfg if workload.guided else 1
    cache = (2 * model.experts * passes + 2) * shard if deployment.step_cache else 0
    return inputs + cache + max(embedding, max(feed_forward, self_attention) + modulation)
