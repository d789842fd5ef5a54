"""Under each stage of DeepSpeed's ZeRO, a wrapped model trains as on one device, on shards, and sums nothing twice."""

import os
import sys
from unittest import mock

import accelerate
import pytest
import torch

from scripts import model_zoo
from tests.support import models, trainers
from tests.support.ranks import mesh_of, torchruns_variables

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the dev extra has DeepSpeed only on Linux")


def import_deepspeed():
    os.environ.update(torchruns_variables(), DS_ACCELERATOR="cpu")
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++ for its own all-reduce
    torch._dynamo.config.disable = True  # it would compile its helpers
    return deepspeed


def config_of(stage):
    zero = {"stage": stage, "reduce_bucket_size": 10**4, "allgather_bucket_size": 10**4}
    zero |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 0} if stage == 3 else {}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    return config | {"zero_optimization": zero}


def loss(model, seed):
    latents = torch.randn(1, 4, 3, 10, 14, generator=torch.Generator().manual_seed(seed))
    inputs = {name: x[:1] for name, x in model_zoo.inputs(models.WAN).items() if isinstance(x, torch.Tensor)}
    return model(**inputs | {"hidden_states": latents})[0].square().mean()


def _train(stage, follow, dp):
    deepspeed, mesh, (model, reference) = import_deepspeed(), mesh_of(2, 1, 1, dp), models.twins()
    optimiser, expected = torch.optim.SGD(reference.parameters(), 0.1), []
    for step in range(3):
        losses = [loss(reference, step + replica) for replica in range(dp)]
        expected.append(losses[mesh.dp_rank].item())
        (sum(losses) / dp).backward()
        optimiser.step()
        optimiser.zero_grad()

    handle, comm, found = models.wrap(model, mesh, follow=follow), mesh.groups.sequence, []
    model.enable_gradient_checkpointing()
    weights = sum(p.numel() for p in model.parameters())
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimiser, config=config_of(stage))[0]
    for step in range(3):
        with mock.patch.object(comm, "sum", wraps=comm.sum) as spy:
            value = loss(engine, step + mesh.dp_rank)
            engine.backward(value)
        engine.step()
        found.append(value.item())

    assert found == pytest.approx(expected, rel=1e-4) and found[2] != pytest.approx(loss(models.twins()[1], 2).item())
    assert models.mode(handle) == ("followed" if follow else "whole-stack"), handle.explain()
    assert handle._components[0].last_stats.share("linear") > 0.9 and len(models.gathers(handle)) == 1, handle.explain()
    # What is left are the gradients of norms, of the modulation and of the prompt, which is not sharded.
    assert sum(call.args[0].numel() for call in spy.call_args_list) < 0.2 * weights


@pytest.mark.parametrize("follow", [None, True], ids=["planned", "followed"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero(on_own_ranks, stage, follow):
    on_own_ranks(2, _train, stage, follow, 1)


def test_zero_3_over_two_replicas(on_own_ranks):
    on_own_ranks(4, _train, 3, True, 2)


def _through_accelerate(add_lines, folder):
    import_deepspeed()
    config = config_of(2) | {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
    with trainers.fresh_accelerate(ACCELERATE_USE_CPU="false", ACCELERATE_USE_DEEPSPEED="true"):
        accelerate.PartialState(cpu=True)  # on CPUs, Accelerate would otherwise join no ranks for DeepSpeed
        accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))
        add_lines(accelerator, model := models.HandWritten())
        accelerate.utils.set_seed(0, device_specific=True)
        loader, seen = torch.utils.data.DataLoader(trainers.clips(6)), []
        engine, _, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.05), loader)
        assert type(engine).__name__ == "DeepSpeedEngine"
        for epoch in range(3):
            for clean in loader:
                accelerator.backward(value := trainers.flow_loss(engine, clean))
                seen.append(value.item())
            (accelerator.load_state if epoch else accelerator.save_state)(folder)
    return seen


def test_accelerates_deepspeed_over_two_replicas(on_own_ranks, tmp_path):
    expected = on_own_ranks(2, _through_accelerate, trainers.no_lines, tmp_path / "plain")
    found = on_own_ranks(4, _through_accelerate, trainers.seqpars_lines, tmp_path / "replicas")
    assert found == [pytest.approx(x, rel=1e-3) for x in expected for _ in range(2)]
