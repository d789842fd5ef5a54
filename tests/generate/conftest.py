import pytest

from tests.generate.hub import Hub
from tests.support import wan


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Each variant as `save_pretrained` writes it, and an image, under a path with a space."""
    folder = tmp_path_factory.mktemp("wan models")
    for variant in wan.VARIANTS:
        wan.pipeline(variant).save_pretrained(folder / variant, max_shard_size="100KB")
    wan.picture().save(folder / "first frame.png")
    return folder


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    return Hub(tmp_path_factory.mktemp("hub"), monkeypatch)
