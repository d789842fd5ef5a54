"""`Generator` on torchrun's ranks with each memory flag, against the stock pipeline, and a followed model."""

import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import seqpar
from scripts import model_zoo
from scripts.support import oracle
from seqpar.weights.quantization import QUANTIZATIONS
from tests.gpu import references
from tests.gpu.inside.recording import Launches
from tests.support import models, wan

RANKS = int(os.environ["WORLD_SIZE"])
# The first step is the high-noise expert's and the second the other's. The ranks do not divide 45 tokens.
REQUEST = {"prompt": wan.PROMPT, "height": 48, "width": 80, "num_frames": 9, "num_inference_steps": 2}
REQUEST |= {"guidance_scale": 3.0, "negative_prompt": ""}
BOUNDARY = 0.9


@pytest.fixture(scope="module")
def mesh():
    return seqpar.init()


@pytest.fixture(scope="module")
def generate(mesh, tmp_path_factory):
    folder = [tmp_path_factory.mktemp("outputs")]
    dist.broadcast_object_list(folder)

    def run(requests=1, **flags):
        """The last request's latents and frames."""
        with seqpar.Generator(output_path=folder[0], boundary_ratio=BOUNDARY, **flags) as model:
            for _ in range(requests):
                path = model.generate(**REQUEST, seed=7, save_latents=True).path
        (latents,) = path.parent.glob(f"{path.stem}.*safetensors")
        return load_file(latents)["latents"], torch.from_numpy(wan.frames(path))

    return run


@pytest.fixture(scope="module")
def resident(generate):
    return generate()


@pytest.fixture(scope="module")
def assert_as_close_as_stock():
    return references.closeness_to_stock(REQUEST, seed=7, boundary_ratio=BOUNDARY)


def test_the_latents_are_the_stock_pipelines(resident, assert_as_close_as_stock):
    assert_as_close_as_stock(resident[0])


@pytest.mark.parametrize(
    ("flags", "logged"),
    [
        ("use_fsdp_inference", "sharded"),
        ("dit_cpu_offload vae_cpu_offload", "parked"),
        ("dit_layerwise_offload text_encoder_cpu_offload pin_cpu_memory", "streamed"),
    ],
)
def test_memory_flags_change_no_value(generate, resident, flags, logged, capsys):
    """A second request finds the weights wherever the first one left them."""
    latents, frames = generate(requests=2 if logged == "parked" else 1, **dict.fromkeys(flags.split(), True))
    assert dist.get_rank() or f"weights {logged}" in capsys.readouterr().out
    assert torch.equal(latents, resident[0]) and torch.equal(frames, resident[1])


@pytest.mark.parametrize(("name", "first_arch", "error"), [("fp8", (8, 9), 1 / 16), ("int8", (7, 5), 1 / 64)])
@torch.no_grad()
def test_a_quantized_layer_uses_its_matmul_where_the_gpu_has_one(mesh, name, first_arch, error):
    torch.manual_seed(0)
    linear, quantized = torch.nn.Linear(64, 32).to(mesh.device, torch.bfloat16), QUANTIZATIONS[name]
    x = torch.randn(1, 45, 64).to(mesh.device, torch.bfloat16)
    layer = quantized(linear.weight, linear.bias, x.dtype, quantized.matmul_works(mesh.device, x.dtype))
    with Launches() as launches:
        found = layer(x)
    assert (f"{name}_linear" in launches.names()) == (torch.cuda.get_device_capability() >= first_arch)
    assert 0 < oracle.relative_l2(found, linear(x)) < error


@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_quantized_weights_can_be_streamed(generate, resident, name):
    kept, streamed = (generate(quantization=name, dit_layerwise_offload=stream)[0] for stream in (False, True))
    assert torch.equal(kept, streamed) and not torch.equal(kept, resident[0])


@pytest.mark.skipif(RANKS % 2, reason="it needs two halves")
def test_cfg_parallel(generate, assert_as_close_as_stock):
    assert_as_close_as_stock(generate(enable_cfg_parallel=True)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_followed_model_forward_and_backward(mesh, dtype):
    def run(device, dtype, wrap):
        model = model_zoo.build(models.FLUX).to(device, dtype)
        inputs = model_zoo.inputs(models.FLUX)
        inputs = {name: x.to(device, dtype) if torch.is_tensor(x) else x for name, x in inputs.items()}
        handle = wrap and seqpar.parallelize(model, mesh, follow=True)
        out = model(**inputs)[0]
        out.square().mean().backward()
        if wrap and RANKS > 1:
            (gather,) = models.gathers(handle)
            assert "its output" in gather
        return [x.cpu() for x in (out, torch.cat([grad.flatten() for grad in models.grads(model).values()]))]

    with Launches() as launches:
        found = run(mesh.device, dtype, wrap=True)
    assert any(name.endswith("attention_backward") for name in launches.names())
    for ours, exact in zip(found, run("cpu", torch.float64, wrap=False)):
        assert oracle.relative_l2(ours, exact) < oracle.TOLERANCE[dtype]
