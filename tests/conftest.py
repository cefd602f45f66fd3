import gc
import os
import re
from pathlib import Path

import pytest

from cotrain.recipe.loading import builtin_embodiments, load_embodiment, load_mixture
from cotrain.testing import build_tokenizer
from cotrain.text.prompts import NEGATIVE_PROMPT
from tests.fetching import wait_for_fetching
from tests.painted import SMALL

SHARED = Path(__file__).parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption("--expected-skips", metavar="PATTERN", help="Fail a test that skips for any other reason.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    expected = item.config.getoption("--expected-skips")
    if expected and report.skipped and not re.search(expected, report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"This skip was not expected. {report.longrepr[2]}"
    return report


def pytest_configure():
    """Two processes run the tests on two cores, so more threads would only spin."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    gc.set_threshold(200_000, 50, 100)


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, so no collection need look at it


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Keep the suite, and the processes it starts, out of the user's own cache."""
    os.environ["COTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "reference").is_dir():
        pytest.skip("needs the reference material in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """The folder of a small real tokenizer."""
    prompts = [load_embodiment(name).prompt or "" for name in builtin_embodiments()]
    return str(build_tokenizer(tmp_path_factory.mktemp("tokenizer"), [*prompts, NEGATIVE_PROMPT]))


@pytest.fixture
def small_recipe(tokenizer):
    """Makes the keys of a small recipe from dataset entries or folders. A section overrides only the keys it names."""

    def make(*datasets, **overrides):
        recipe = load_mixture({**SMALL, "datasets": list(datasets), "tokenizer": tokenizer}, overrides)
        return recipe.model_dump(mode="json", exclude_unset=True)

    return make


@pytest.fixture
def small_data(small_recipe):
    """Makes a data module from the same arguments, and sets it up."""
    from cotrain import CotrainDataModule

    def make(*datasets, **overrides):
        data = CotrainDataModule(small_recipe(*datasets, **overrides))
        data.setup("fit")
        return data

    return make


@pytest.fixture(scope="session")
def s3_server():
    from tests.s3_server import S3

    yield (server := S3())
    server.close()


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path):
    """The server, with the environment pointing at it alone, nothing counted yet, and an empty block cache."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name, value in (s3_server.environment | {"COTRAIN_BLOCK_CACHE": str(tmp_path / "blocks")}).items():
        monkeypatch.setenv(name, value)
    s3_server.proxy.reset()
    yield s3_server
    wait_for_fetching()
