"""Getting a model's files: a hub that fails for a while, a disk that is too small, a file larger than the host."""

import concurrent.futures
import importlib.metadata
import json
import os
import shutil
import sys
import types
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

from seqpar.cli.main import main
from seqpar.families import registry
from seqpar.families.wan.checkpoints import BUILT_IN
from seqpar.weights import hub as client
from seqpar.weights.files import WeightFiles, check_disk_space
from seqpar.weights.formats.mapping import DTYPES

EXPERT = "transformer/diffusion_pytorch_model.safetensors"
HEADER = "parse_safetensors_file_metadata"


def status(code, headers=None):
    response = types.SimpleNamespace(status_code=code, headers=headers or {}, request=None)
    return errors.HfHubHTTPError(f"{code} from the hub", response=response)


def not_in_the_cache(cause):
    """As `snapshot_download` reports a failure to resolve the revision."""
    error = errors.LocalEntryNotFoundError("cannot find the snapshot")
    error.__cause__ = cause
    return error


@pytest.fixture
def waits(hub, monkeypatch):
    """The seconds waited for, in place of the waiting."""
    hub.repositories["some/model"], seconds = BUILT_IN, []
    monkeypatch.setattr(client, "time", types.SimpleNamespace(sleep=seconds.append))
    return seconds


def get_an_expert():
    files = WeightFiles.locate("transformer_weights_path", "some/model/transformer")
    files.header()
    check_disk_space([files])
    files.fetch()
    return files


@pytest.mark.parametrize("function", ["snapshot_download", "list_repo_files", HEADER])
def test_every_request_outlasts_failures_that_pass(hub, waits, function, caplog):
    hub.failures[function] = [
        status(503),
        status(429, {"Retry-After": "7"}),
        status(429, {"RateLimit": '"api";r=0;t=40'}),
        not_in_the_cache(status(502)),
        type("ReadTimeout", (Exception,), {})(),
    ]
    assert get_an_expert().map_tensors().keys() == load_file(BUILT_IN / EXPERT).keys()
    assert waits == [1, 7, 41, 8, 16] and "again in 7 s" in caplog.text


@pytest.mark.parametrize(
    ("failures", "retries"),
    [
        ([status(503)] * 6, 5),
        ([status(404)], 0),
        ([status(429, {"Retry-After": "86400"})], 0),
        ([not_in_the_cache(ConnectionError("no network"))], 0),
    ],
)
def test_a_failure_that_stays_is_refused_by_its_flag(hub, waits, failures, retries):
    hub.failures[HEADER] = list(failures)
    with pytest.raises(ValueError, match=f"--transformer-weights-path .*{failures[0]}"):
        get_an_expert()
    assert len(waits) == retries and not hub.weights


@pytest.mark.parametrize("function", ["snapshot_download", HEADER])
@pytest.mark.parametrize(("code", "advice"), [("GatedRepo", "accept its licence"), ("RepoNotFound", "check its name")])
def test_a_repository_that_needs_a_token_says_so(hub, waits, function, code, advice):
    """The error is the one that the real client makes of the hub's answer."""
    http = sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]
    request = http.Request("GET", "https://huggingface.co/some/model/resolve/main/config.json")
    with pytest.raises(errors.HfHubHTTPError) as refusal:
        huggingface_hub.utils.hf_raise_for_status(http.Response(401, headers={"X-Error-Code": code}, request=request))
    hub.failures[function] = [refusal.value]
    with pytest.raises(ValueError, match=f"{advice}.*HF_TOKEN"):
        get_an_expert()
    assert not waits


def test_a_machines_ranks_ask_for_a_header_once(hub):
    hub.repositories["some/model"] = BUILT_IN

    def read_as_a_rank(_):
        return registry.locate("some/model", "decaf")[0].weights("transformer").header()

    registry.locate("some/model", "decaf")
    with concurrent.futures.ThreadPoolExecutor(4) as ranks:
        headers = list(ranks.map(read_as_a_rank, range(4)))
    assert headers == [registry.locate(None)[0].weights("transformer").header()] * 4 and hub.requests[HEADER] == 1
    (kept,) = hub.cache.glob("*/seqpar_headers/decaf/*.json")
    kept.write_text(kept.read_text()[:100])
    assert read_as_a_rank(0) == headers[0]


def test_a_download_is_held_against_the_disk_less_what_is_in_the_cache(hub, monkeypatch):
    hub.repositories["some/model"] = BUILT_IN
    size = (BUILT_IN / EXPERT).stat().st_size

    def fits(free):
        """At a new commit each time, and with one file named twice."""
        monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=free))
        files = [registry.locate("some/model")[0].weights("transformer") for _ in range(2)]
        try:
            check_disk_space([*files, registry.locate(None)[0].weights("vae")])
        except ValueError as error:
            assert "HF_HUB_CACHE" in str(error) and str(hub.cache) in str(error)
            return False
        return True

    assert fits(size) and not fits(size - 1) and not hub.weights
    hub.blob("some/model", EXPERT).with_suffix(".incomplete").write_bytes(bytes(1000))
    assert fits(size) and not fits(size - 1)  # the client starts such a file again
    registry.locate("some/model")[0].weights("transformer").fetch()
    assert fits(0)


@pytest.mark.parametrize("name", ["T2V-A14B", "I2V-A14B", "ti2v-5b"])
def test_the_planners_name_for_a_model_is_its_hub_id_unless_a_folder_has_it(hub, name, tmp_path, monkeypatch):
    hub_id = f"Wan-AI/Wan2.2-{name.upper()}-Diffusers"
    hub.repositories[hub_id] = BUILT_IN
    monkeypatch.chdir(tmp_path)
    assert registry.locate(name)[0].source.hub_id == hub_id
    (tmp_path / name).symlink_to(BUILT_IN)
    assert registry.locate(name)[0].source.hub_id is None


def test_the_version(capsys):
    with pytest.raises(SystemExit) as ending:
        main(["--version"])
    assert ending.value.code == 0 and capsys.readouterr().out == f"seqpar {importlib.metadata.version('seqpar')}\n"


def write_by_hand(path, header, data=b"", misaligned=False):
    """Data that is not given is a hole, which takes no room on the disk."""
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + misaligned)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    os.truncate(path, 8 + len(text) + max(entry["data_offsets"][1] for entry in header.values()))
    return WeightFiles.locate("transformer_weights_path", str(path))


def test_mapped_tensors_equal_the_librarys_and_leave_the_file_alone(tmp_path):
    tensors = {name: (torch.rand(33, 67) * 100).to(dtype) for name, dtype in DTYPES.items()}
    tensors |= {"scalar": torch.tensor(3.0), "empty": torch.zeros(0, 4)}
    save_file(tensors, path := tmp_path / "x.safetensors", {"a": "b"})
    before, found = path.read_bytes(), WeightFiles.locate("lora_path", str(path)).map_tensors()
    assert found.keys() == tensors.keys()
    assert all(
        found[key].dtype == x.dtype and torch.equal(found[key].double(), x.double()) for key, x in tensors.items()
    )
    found["F32"].zero_()
    assert path.read_bytes() == before

    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    odd = write_by_hand(tmp_path / "odd.safetensors", {"x": entry}, torch.ones(2).numpy().tobytes(), misaligned=True)
    x = odd.map_tensors()["x"]
    assert x.tolist() == [1, 1] and x.data_ptr() % 4 == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_larger_than_the_hosts_memory_is_mapped_once_and_a_tensor_at_a_time(tmp_path):
    import psutil

    size = 2**26
    count = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) // size
    header = {
        f"blocks.{n}.weight": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [n * size, (n + 1) * size]}
        for n in range(count)
    }
    files = write_by_hand(path := tmp_path / "expert.safetensors", header)

    def mapped_tensors():
        ranges = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]
        return round(sum(int(end, 16) - int(start, 16) for start, end in (x.split("-") for x in ranges)) / size)

    descriptors = psutil.Process().num_fds()
    tensors = files.map_tensors()
    assert mapped_tensors() == count and psutil.Process().num_fds() <= descriptors
    view = tensors["blocks.1.weight"][-4:]
    del tensors
    assert mapped_tensors() == 1 and not view.any()
    path.unlink()
