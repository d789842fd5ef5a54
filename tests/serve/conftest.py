import pytest

from tests.generate import weight_files
from tests.serve.support import Server, until

LIMITS = "--max-queued=3", "--max-kept=8", "--max-upload-mib=1", "--max-prompt-chars=200", "--max-pixels=200000"
LIMITS += "--max-uploads=2", "--body-timeout=3"


@pytest.fixture(scope="session")
def style(tmp_path_factory):
    """The file of the LoRA that the server offers."""
    return weight_files.save(
        tmp_path_factory.mktemp("lora") / "a.safetensors", weight_files.lora(weight_files.comfy)[0]
    )


@pytest.fixture(scope="session")
def started(tmp_path_factory, style):
    flags = "--num-gpus=2", "--flow-shift=4", f"--named-lora=style={style}", *LIMITS
    running = Server(tmp_path_factory.mktemp("jobs"), *flags)
    yield running
    running.stop()


@pytest.fixture
def server(started):
    yield started
    for video in started.client.videos.list(limit=2):  # deleting while paging
        started.client.videos.delete(video.id)
    assert not started.client.videos.list().data
    until(lambda: not started.metric("seqpar_running_jobs") and not list(started.folder.glob("video_*")))
