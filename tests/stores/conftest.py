import pytest

from cotrain.stores.store import Store
from cotrain.testing import Episode, write_dataset
from tests.commands.conftest import cotrain, recipe_file  # noqa: F401
from tests.painted import FAST, RAW, painted_episode
from tests.stores import encoders

PICTURES, WORDS = "tests.stores.encoders:pictures", "tests.stores.encoders:words"


def write_arm(root):
    """Episode 0 has a new instruction at row 25, and episode 2 is too short for a window."""
    episodes = [painted_episode(number, length, cameras=2) for number, length in enumerate((45, 30, 9, 28))]
    episodes[0] = Episode(episodes[0].videos, episodes[0].columns, ["Reach."] * 25 + ["Lift the cube"] * 20)
    return {"path": str(write_dataset(root, episodes, encoding=FAST)), "embodiment": RAW, "validation_episodes": [3]}


@pytest.fixture(scope="session")
def arm(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("stores") / "arm")


@pytest.fixture
def seen():
    encoders.seen.clear()
    return encoders.seen


def entries_of(folder, kind="latents"):
    store = Store.open(str(folder), kind, retry_seconds=0)
    return {key: store.read(key) for key in store.index.keys.tolist()}
