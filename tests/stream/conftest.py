import pytest

from tests.painted import painted_dataset


@pytest.fixture(scope="session")
def roots(tmp_path_factory):
    """Two datasets that no test changes: `arm` with two cameras, and `hand` with one."""
    folder = tmp_path_factory.mktemp("datasets")
    return (
        painted_dataset(folder / "arm", lengths=(40, 30, 50, 20), cameras=2),
        painted_dataset(folder / "hand", lengths=(30, 20, 20), version="v3.0"),
    )


@pytest.fixture
def mixed(roots, small_data):
    """Makes a data module of both, with augmentation and an episode of each held out."""

    def make(**overrides):
        entries = [{"path": root, "validation_episodes": [1]} for root in roots]
        settings = {"batches_per_epoch": 6, "video": {"augment": True, "crop": 0.9}}
        batch = {} if "global_batch_size" in overrides else {"batch_size": 2}
        return small_data(*entries, **{**settings, **batch, **overrides})

    return make
