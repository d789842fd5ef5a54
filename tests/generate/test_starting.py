"""Which device the ranks take, and what happens before a download."""

import logging
import shutil
import time
from unittest import mock

import psutil
import pytest
import torch
import transformers

from seqpar.generate import coordinator, prepare
from seqpar.generate.workers.processes import WorkerProcesses
from seqpar.options.declarations import LoadOptions
from tests.generate.support import generate, output
from tests.serve.support import until
from tests.support import wan


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)

    return pretend


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [(0, {}, "cpu"), (1, {}, "cpu"), (3, {}, "cpu"), (4, {}, "cuda"), (4, {"device": "cpu"}, "cpu")],
)
def test_the_built_in_model_takes_cpu_ranks_if_gpus_are_too_few(gpus, count, options, expected):
    gpus(count)
    assert prepare.choose_ranks(LoadOptions(num_gpus=4, **options)) == (4, expected)


@pytest.mark.parametrize(
    ("count", "options"), [(1, {"model_path": "a/b"}), (1, {"device": "cuda"}), (0, {"device": "cuda"})]
)
def test_a_real_model_or_a_named_device_is_refused(gpus, count, options):
    gpus(count)
    with pytest.raises(ValueError, match="GPU"):
        prepare.choose_ranks(LoadOptions(num_gpus=4, **options))


def test_a_hub_id_is_resolved_once_and_no_pickle_is_fetched(hub, saved, tmp_path):
    hub.repositories["some/model"] = folder = shutil.copytree(saved / "T2V", tmp_path / "repository")
    (folder / "vae/diffusion_pytorch_model.bin").write_bytes(b"")
    hub.branches["v2"] = "decaf"
    words = ["generate", "--model-path=some/model", *wan.flags(wan.arguments("T2V")), *output(tmp_path)]
    generate(words)
    generate([*words, "--revision=v2"])
    assert list(dict.fromkeys(hub.revisions)) == ["c0ffee", "decaf"]
    assert hub.weights and all(name.endswith(".safetensors") for name in hub.weights)


def _download_slowly_on_rank_1(words, folder):
    """Rank 1's download ends only once rank 0 waits at the store. Had rank 0 entered a collective, it never would."""
    waiting, counts = folder / "rank 0 is waiting", coordinator.RankCoordinator._heartbeat_counts
    downloaded, rank = [], torch.distributed.get_rank()

    def download(config, jobs):
        deadline = time.monotonic() + 120  # only so that a failure does not hang
        while rank == 1 and not waiting.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        downloaded.append(waiting.exists())

    def announce_waiting(self):
        if rank == 0 and downloaded:
            waiting.touch()
        return counts(self)

    with (
        mock.patch.object(prepare, "download", download),
        mock.patch.object(coordinator.RankCoordinator, "_heartbeat_counts", announce_waiting),
        mock.patch("seqpar.generate.batches.running.run_all", return_value=[]),
    ):
        generate(words)
    return downloaded


def test_no_collective_is_open_while_another_rank_downloads(on_ranks, tmp_path):
    assert on_ranks(2, _download_slowly_on_rank_1, ["generate", *output(tmp_path)], tmp_path) == [[False], [True]]


def _wait_for_a_silent_rank():
    with mock.patch.multiple(coordinator, SILENCE_SECONDS=0.3, HEARTBEAT_SECONDS=60):
        ranks = coordinator.RankCoordinator("cpu")
        if torch.distributed.get_rank() == 0:
            with pytest.raises(RuntimeError, match="no sign of life"):
                ranks._barrier()
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 1:
            ranks._barrier()
        ranks.close()


def test_a_rank_that_has_died_is_not_waited_for(on_ranks):
    on_ranks(2, _wait_for_a_silent_rank)


def test_checking_the_headers_leaves_the_download_its_progress_bars(saved):
    transformers.utils.logging.enable_progress_bar()
    prepare.check_weights(prepare.configure(LoadOptions(str(saved / "T2V"), device="cpu"), stays_loaded=True), [])
    assert transformers.utils.logging.is_progress_bar_enabled() and logging.root.manager.disable == logging.NOTSET


@pytest.mark.slow
def test_the_launcher_imports_no_torch_and_the_ranks_import_theirs_before_they_are_given_a_model():
    processes = WorkerProcesses(2, "cpu", stall_timeout=600, variables={})
    try:
        launcher = psutil.Process(processes._process.pid)

        def with_torch():
            return [x for x in launcher.children(recursive=True) if any("libtorch" in m.path for m in x.memory_maps())]

        until(lambda: len(with_torch()) == 3)  # the server that they fork from is the third
        assert not any("libtorch" in mapped.path for mapped in launcher.memory_maps())
    finally:
        processes.stop()
