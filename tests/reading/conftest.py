import shutil

import pytest

from tests.painted import RAW, painted_dataset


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
