"""Mixture control: which datasets and episodes are drawn, and how often."""

import numpy as np
import pytest
import yaml

from cotrain import CotrainDataModule, CotrainError
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.loading import load_mixture
from tests.painted import RAW
from tests.stream.recording import batches_of


@pytest.fixture
def shares(small_recipe):
    """Of 2,000 planned samples from `first` on, by dataset name."""

    def measure(*entries, first=0, **overrides):
        mixture = BoundMixture.open(load_mixture(small_recipe(*entries, **overrides)))
        sampler = mixture.sampler()
        drawn = [sampler[position].dataset for position in range(first, first + 2000)]
        return {dataset.name: drawn.count(index) / 2000 for index, dataset in enumerate(mixture.datasets)}

    return measure


def near(**shares):
    return pytest.approx(shares, abs=0.003)


def episodes_of(data):
    return {episode for batch in batches_of(data, 4) for episode in batch["episode_index"].tolist()}


def test_a_weight_is_the_share_of_samples_whatever_the_size(roots, shares):
    arm, hand = roots
    assert shares(arm, hand) == near(arm=0.5, hand=0.5)
    assert shares(arm, {"path": hand, "weight": 3}) == near(arm=0.25, hand=0.75)
    assert shares({"path": arm, "weight": 0}, hand) == {"arm": 0, "hand": 1}


@pytest.mark.parametrize(("temperature", "ratio"), [(1, 2), (2, 2**0.5), (0.5, 4)])
def test_size_temperature(roots, shares, temperature, ratio):
    assert shares(*roots, size_temperature=temperature) == near(arm=ratio / (1 + ratio), hand=1 / (1 + ratio))


def test_a_glob_splits_one_weight_by_size(roots, shares):
    group = {"path": roots[0].parent / "*", "weight": 3}
    assert shares(group, {"path": roots[1], "name": "extra"}) == near(arm=0.5, hand=0.25, extra=0.25)
    assert shares(group | {"name": "lab"}).keys() == {"lab-arm", "lab-hand"}
    assert list(shares(roots[0], roots[0], roots[0])) == ["arm", "arm-2", "arm-3"]


def test_a_schedule_is_linear_between_its_points_and_level_outside(roots, shares):
    entries = roots[0], {"path": roots[1], "schedule": {10_000: 3, 1_010_000: 0}}
    assert shares(*entries) == near(arm=0.25, hand=0.75)
    assert shares(*entries, first=509_000) == near(arm=0.4, hand=0.6)
    assert shares(*entries, first=1_010_000) == {"arm": 1, "hand": 0}


def test_a_dataset_that_fades_out_ends_where_its_schedule_does(roots, small_recipe, tmp_path):
    keys = small_recipe(roots[0], {"path": roots[1], "schedule": {0: 9, 40: 0}})
    (tmp_path / "mix.yaml").write_text(yaml.safe_dump(keys))
    batches = batches_of(CotrainDataModule.from_yaml(tmp_path / "mix.yaml", batch_size=8), 24)
    datasets = np.concatenate([batch["dataset_index"] for batch in batches])
    assert datasets[:16].mean() > 0.7
    assert not datasets[40:].any()


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"episodes": [0, 3]}, {0, 3}),
        ({"episodes": "1:3"}, {1, 2}),
        ({"exclude_episodes": [0, 99]}, {1, 2, 3}),
        ({"episodes": ["0:3"], "exclude_episodes": [1], "validation_episodes": [2]}, {0}),
    ],
)
def test_episode_selection(roots, small_data, selection, expected):
    assert episodes_of(small_data({"path": roots[0], **selection}, batch_size=16)) == expected


@pytest.mark.parametrize("text", ["[0, 2]", "datasets: {arm: [0, '2:3'], hand: [1]}"])
def test_episodes_from_a_file(roots, small_data, tmp_path, text):
    (tmp_path / "bad.yaml").write_text(text)
    assert episodes_of(small_data({"path": roots[0], "exclude_episodes": tmp_path / "bad.yaml"}, batch_size=8)) == {
        1,
        3,
    }


@pytest.mark.parametrize(
    ("entry", "settings", "message"),
    [
        ({"weight": 1, "schedule": {0: 1}}, {}, "`weight` and `schedule`"),
        ({"weight": 1}, {"size_temperature": 1}, "`size_temperature` sets every share"),
        ({"schedule": {0: 1}}, {"size_temperature": 1}, "`size_temperature` sets every share"),
        ({}, {"batch_size": 1, "global_batch_size": 2}, "both set the batch"),
        ({"weight": -1}, {}, "negative"),
        ({"weight": float("nan")}, {}, "weight"),
        ({"weight": float("inf")}, {}, "weight"),
        ({"weight": 0}, {}, "arm are all zero"),
        ({"schedule": {0: 1, 50: 0}}, {}, "all zero at position 50"),
        ({"episodes": [9]}, {}, "`episodes` names 9"),
        ({"episodes": [0], "exclude_episodes": [0]}, {}, "episode"),
        ({"episodes": [0, 2], "validation_episodes": [1]}, {}, "`validation_episodes` names 1"),
        ({"validation_episodes": ["0:4"]}, {}, "every episode is held out"),
        ({"path": "nowhere/*"}, {}, "matches no folder"),
    ],
)
def test_contradictory_settings_are_refused(roots, small_data, entry, settings, message):
    with pytest.raises(CotrainError, match=message):
        small_data({"path": roots[0], **entry}, **settings)


def test_a_dataset_may_serve_validation_alone(roots, small_data):
    held_out = {"path": roots[1], "embodiment": RAW, "weight": 0, "validation_episodes": ["0:3"]}
    data = small_data({"path": roots[0], "embodiment": RAW}, held_out, batch_size=16)
    assert not batches_of(data, 1)[0]["dataset_index"].any()
    assert [loader.name for loader in data.val_dataloader()] == ["hand"]
