"""After `seqpar.init(accelerator=...)`, a run over replicas is the run of as many plain processes."""

import os
import pickle
import re

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DataLoaderConfiguration, set_seed
from torch.utils.data import DataLoader, IterableDataset

import seqpar
from tests.support import models, trainers, wan
from tests.support.trainers import fresh_accelerate, no_lines, seqpars_lines


def run(job, add_lines, *args, launched=True):
    with fresh_accelerate(launched):
        return job(add_lines, *args)


def assert_same_run(on_ranks, replicas, job, *args, compare=lambda x: x):
    """`job(add_lines, *args)` returns the same on each rank of a replica as on the plain process that it stands for."""
    expected = on_ranks(2, run, job, no_lines, *args) if replicas == 2 else [run(job, no_lines, *args, launched=False)]
    found = on_ranks(2 * replicas, run, job, seqpars_lines, *args)
    assert found == [compare(x) for x in expected for _ in range(2)]
    return expected


def _twice(add_lines, trainer, folder):
    folder = folder / add_lines.__name__
    return trainer(add_lines, folder) + trainer(add_lines, folder, resume=True)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("trainer", [trainers.like_diffusers, trainers.like_diffsynth, trainers.like_musubi])
def test_a_trainer_gives_the_plain_runs_losses_and_steps_through_a_resume(on_ranks, trainer, replicas, tmp_path):
    assert_same_run(on_ranks, replicas, _twice, trainer, tmp_path, compare=lambda x: pytest.approx(x, rel=1e-3))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(11) + torch.randint(100, ()))


def _loaders(add_lines):
    seen = []
    for options in ({}, {"split_batches": True}, {"dispatch_batches": True}, {"dispatch_batches": False}):
        accelerator = accelerate.Accelerator(dataloader_config=DataLoaderConfiguration(**options))
        add_lines(accelerator, models.HandWritten())
        set_seed(0)
        for loader in (DataLoader(range(11), 2, shuffle=True), DataLoader(Stream(), 2)):
            loader = accelerator.prepare(loader)
            seen += [(x.tolist(), accelerator.gather_for_metrics(x).tolist(), torch.rand(()).item()) for x in loader]
            seen += [x.tolist() for x in accelerate.skip_first_batches(loader, 2)]
    return seen


@pytest.mark.parametrize("replicas", [1, 2])
def test_every_kind_of_loader(on_ranks, replicas):
    assert_same_run(on_ranks, replicas, _loaders)


def _metrics_and_seeds(add_lines):
    accelerator = accelerate.Accelerator()
    add_lines(accelerator, models.HandWritten())
    set_seed(5, device_specific=True)
    x, counts = torch.rand(3).mul(64).round(), torch.tensor([accelerator.process_index + 1, -3])
    seen = [accelerator.num_processes, accelerator.state.num_processes, accelerator.process_index, x.tolist()]
    seen += [accelerator.gather({"x": x, "sum": x.sum()})["sum"].tolist(), accelerator.reduce(x, "mean").tolist()]
    seen += [y.tolist() for y in accelerator.reduce([x, counts])]
    seen += [
        accelerator.gather_for_metrics([f"text {i}" for i in x]) for x in accelerator.prepare(DataLoader(range(5), 2))
    ]
    with accelerator.split_between_processes(list("abc")) as own:
        seen.append(own)
    if accelerator.is_last_process:
        accelerator.set_trigger()
    seen += [accelerator.check_trigger(), accelerator.check_trigger()]
    assert accelerator.is_main_process == (dist.get_rank() == 0)
    assert accelerator.is_last_process == (dist.get_rank() == dist.get_world_size() - 1)
    assert pickle.loads(pickle.dumps(accelerate.Accelerator())).num_processes == 2
    return seen


def test_metrics_and_seeds(on_ranks):
    assert_same_run(on_ranks, 2, _metrics_and_seeds)


def _saved_by_all(add_lines, folder):
    accelerator, folder = accelerate.Accelerator(), folder / add_lines.__name__
    add_lines(accelerator, models.HandWritten())
    set_seed(0, device_specific=True)
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    set_seed(9)
    accelerator.load_state(folder)
    return sorted(os.listdir(folder)), torch.rand(()).item()


def test_a_state_has_one_set_of_generators_for_each_replica(on_ranks, tmp_path):
    assert_same_run(on_ranks, 2, _saved_by_all, tmp_path)


def _loader_on_one_rank():
    with fresh_accelerate():
        accelerator = accelerate.Accelerator()
        paused = seqpars_lines(accelerator, models.HandWritten())
        loader = accelerator.prepare(DataLoader(range(3)))
        if accelerator.is_main_process:
            with paused():
                assert len(list(loader)) == 3
        assert len(list(loader)) == 3
    with fresh_accelerate():
        assert accelerate.Accelerator().num_processes == 2


def test_a_paused_rank_reads_a_loader_alone_and_a_new_state_is_plain(on_ranks):
    on_ranks(2, _loader_on_one_rank)


def _refusals():
    with pytest.raises(ValueError, match=r"must be an accelerate\.Accelerator"):
        seqpar.init(accelerator="cuda")
    with fresh_accelerate(launched=False), pytest.raises(ValueError, match="joined 1 of the job's 2 ranks"):
        seqpar.init(accelerator=accelerate.Accelerator())
    with fresh_accelerate():
        accelerator = accelerate.Accelerator()
        with pytest.raises(ValueError, match="accelerator is given on rank 0, absent on rank 1"):
            seqpar.init(accelerator=accelerator if accelerator.is_main_process else None)
        accelerator.prepare(DataLoader(range(4)))
        with pytest.raises(ValueError, match="before prepare"):
            seqpar.init(accelerator=accelerator)


def test_an_accelerator_that_cannot_count_replicas_is_refused(on_ranks):
    on_ranks(2, _refusals)


def _manual(add_lines):
    (code,) = re.findall(r"## Accelerate.*?```py\n(.*?)```", (wan.ROOT / "docs/trainers.md").read_text(), re.S)
    os.chdir(wan.ROOT)
    exec(code if add_lines is seqpars_lines else re.sub(r".*= seqpar\..*", "", code), scope := {})
    return scope["velocity"].flatten()[:16].tolist()


def test_the_manuals_script(on_ranks):
    assert_same_run(on_ranks, 2, _manual, compare=lambda x: pytest.approx(x, abs=1e-3))
