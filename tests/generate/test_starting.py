"""Which device the ranks take, and what happens before a download."""

import logging
import shutil
import time
from unittest import mock

import pytest
import torch
import transformers

from seqpar import launch
from seqpar.generate import prepare
from seqpar.generate.workers import coordinator
from seqpar.options.declarations import Setup
from tests.generate.support import generate, output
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
    assert prepare.choose_ranks(Setup(num_gpus=4, **options)) == (4, expected)


@pytest.mark.parametrize(
    ("count", "options"), [(1, {"model_path": "a/b"}), (1, {"device": "cuda"}), (0, {"device": "cuda"})]
)
def test_a_real_model_or_a_named_device_is_refused(gpus, count, options):
    gpus(count)
    with pytest.raises(ValueError, match="GPU"):
        prepare.choose_ranks(Setup(num_gpus=4, **options))


def test_a_hub_id_is_resolved_once_and_no_pickle_is_fetched(hub, saved, tmp_path):
    hub.repositories["some/model"] = folder = shutil.copytree(saved / "T2V", tmp_path / "repository")
    (folder / "vae/diffusion_pytorch_model.bin").write_bytes(b"")
    hub.branches["v2"] = "decaf"
    words = ["generate", "--model-path=some/model", *wan.flags(wan.arguments("T2V")), *output(tmp_path)]
    generate(words)
    generate([*words, "--revision=v2"])
    assert list(dict.fromkeys(hub.revisions)) == ["c0ffee", "decaf"]
    assert hub.weights and all(name.endswith(".safetensors") for name in hub.weights)


def _download_slowly_on_rank_1(words):
    waits, share = [], torch.distributed.all_to_all_single

    def timed(*args, **kwargs):
        start = time.monotonic()
        (work := share(*args, **kwargs)).wait()
        waits.append(time.monotonic() - start)
        return work

    with (
        mock.patch.object(prepare.Model, "fetch", lambda self, _: time.sleep(3 * torch.distributed.get_rank()) or self),
        mock.patch("torch.distributed.all_to_all_single", timed),
        mock.patch.object(launch, "run"),
    ):
        generate(words)
    return max(waits)


def test_no_collective_is_open_while_another_rank_downloads(on_ranks, tmp_path):
    assert max(on_ranks(2, _download_slowly_on_rank_1, ["generate", *output(tmp_path)])) < 2


def _wait_for_a_silent_rank():
    with mock.patch.multiple(coordinator, SILENCE_SECONDS=0.3, PULSE_SECONDS=60):
        ranks = coordinator.Together("cpu")
        if torch.distributed.get_rank() == 0:
            with pytest.raises(RuntimeError, match="no sign of life"):
                ranks._meet()
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 1:
            ranks._meet()
        ranks.close()


def test_a_rank_that_has_died_is_not_waited_for(on_ranks):
    on_ranks(2, _wait_for_a_silent_rank)


def test_checking_the_headers_leaves_the_download_its_progress_bars(saved):
    transformers.utils.logging.enable_progress_bar()
    prepare.locate(Setup(str(saved / "T2V"), device="cpu")).fetch([], stays=True)
    assert transformers.utils.logging.is_progress_bar_enabled() and logging.root.manager.disable == logging.NOTSET
