import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download

from tests.fetching import wait_for_fetching
from tests.painted import RAW, painted_dataset
from tests.reading.hub_server import REPOSITORY, Hub, forget_connections


@pytest.fixture(autouse=True)
def quiet_av1_encoder(monkeypatch):
    monkeypatch.setenv("SVT_LOG", "1")


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    return {version: painted_dataset(root / version, (20, 20, 20), version=version) for version in ("v2.1", "v3.0")}


@pytest.fixture
def v2(originals, tmp_path):
    """Three episodes of 20 rows and one camera, to edit."""
    return shutil.copytree(originals["v2.1"], tmp_path / "v2")


@pytest.fixture
def v3(originals, tmp_path):
    """As `v2`, in shared files."""
    return shutil.copytree(originals["v3.0"], tmp_path / "v3")


@pytest.fixture
def load(small_data):
    """Opens a dataset with its numbers left as they are. Keywords change the embodiment."""
    return lambda root, **changes: small_data({"path": root, "embodiment": RAW | changes})


@pytest.fixture
def infer(small_data):
    """Opens a dataset with no embodiment."""
    return lambda root, **overrides: small_data({"path": root}, **overrides)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        # huggingface_hub reads its environment once, on import.
        settings = {
            "ENDPOINT": server.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "no token"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setattr(file_download, name, value, raising=False)  # older versions keep a copy
        assert huggingface_hub.hf_hub_url(REPOSITORY, "file").startswith(server.address)
        assert huggingface_hub.HfApi().endpoint == server.address
        monkeypatch.delenv("HF_TOKEN", raising=False)
        for name in ("HF_HUB_CACHE", "HF_TOKEN_PATH", "HF_HOME"):  # for the workers
            monkeypatch.setenv(name, settings[name])
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("COTRAIN_CACHE", str(tmp_path / "cache"))
        forget_connections()
        yield server
        wait_for_fetching()
    forget_connections()
