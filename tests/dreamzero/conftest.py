import json
import shutil
from functools import cache

import pytest
import torch.distributed as dist

from tests.dreamzero.narrow import CANVAS, composed, launch_line, narrowed, without_cuda, write_weights


@pytest.fixture(scope="module")
def dreamzero():
    """Skips unless DreamZero can be imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
        pytest.importorskip("groot.vla.experiment", reason="needs DreamZero, with its dependencies")
    with without_cuda():
        yield


@pytest.fixture(scope="module")
def line(dreamzero, tmp_path_factory, tokenizer):
    """Gives the launch line of a narrow 5B or 14B."""
    folder = shutil.copytree(tokenizer, tmp_path_factory.mktemp("dreamzero") / "tokenizer")
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}'
    )

    @cache
    def of(size):
        words = launch_line(size, weights := tmp_path_factory.mktemp(size), folder)
        write_weights(composed(words), weights)
        return words

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with narrowed():
        yield of
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def recipe(shared, tokenizer, tmp_path_factory):
    """DROID, a robot that DreamZero does not know, and video without actions. Episode 2 of `cr5` is short."""
    data, path = shared / "datasets", tmp_path_factory.mktemp("recipe") / "mix.yaml"
    datasets = [
        {"path": str(data / "droid_mini"), "embodiment": "oxe_droid", "validation_episodes": [5]},
        {"path": str(data / "cr5"), "validation_episodes": [4]},
        {"path": str(data / "gr1_sim"), "name": "human", "embodiment": "mecka_hands", "validation_episodes": [4]},
    ]
    settings = {"video": CANVAS["5B"], "validation": {"max_windows": 1}, "num_workers": 0}
    path.write_text(json.dumps({"datasets": datasets, "tokenizer": tokenizer, **settings}))
    return path
