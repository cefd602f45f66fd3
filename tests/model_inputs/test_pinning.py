"""Pinned statistics: whose they are, and whether they describe what the recipe's steps give."""

import json

import numpy as np
import pytest
import torch

from cotrain import CotrainError, CotrainStream
from cotrain.artifacts import episode_lists, statistics
from cotrain.artifacts.state import STATE_FILE
from cotrain.mixture.mixture import BoundMixture
from cotrain.mixture.statistics import owner_of
from cotrain.recipe.loading import load_mixture
from tests.model_inputs.generated import arm, dataset_of, motion_columns

RELATIVE = {"step": "relative_action", "parts": ["arm"]}
FRACTION = {"step": "gripper_fraction", "parts": ["arm"], "closed": 0, "open": 40}


@pytest.fixture(scope="module")
def picks(tmp_path_factory):
    """Three datasets in folders called `pick`, whose values lie around 10, 20 and 30."""

    def episodes(number):
        return ({key: values + 10 * number for key, values in motion_columns(seed).items()} for seed in range(2))

    return [dataset_of(tmp_path_factory.mktemp("lab") / "pick", *episodes(number)) for number in (1, 2, 3)]


@pytest.fixture
def recipe(small_recipe):
    def make(*entries, steps=(), **settings):
        entries = [one if isinstance(one, dict) else {"path": one} for one in entries]
        return load_mixture(small_recipe(*({"embodiment": arm(steps=steps), **one} for one in entries), **settings))

    return make


def written(folder, kind, recipe):
    stream, file = CotrainStream(recipe), folder / "pinned.json"
    stored = json.loads(
        statistics.statistics_json(zip(map(owner_of, stream.mixture.datasets), stream.mixture.statistics, strict=True))
    )
    if kind == "processor":
        stream.processor().save(file := folder)
    elif kind == "checkpoint":
        torch.save({"state_dict": {}, "CotrainDataModule": stream.state_dict()}, file := folder / "last.ckpt")
    elif kind == "checkpoint folder":
        (file := folder).joinpath(STATE_FILE).write_text(json.dumps(stream.state_dict()))
    elif kind == "first release":
        entries = {
            name: {key: one[key] for key in ("embodiment", "statistics")} for name, one in stored["datasets"].items()
        }
        file.write_text(json.dumps(stored | {"datasets": entries}))
    else:
        file.write_text(json.dumps({"arm": stored["datasets"]["pick"]} if kind == "dreamzero" else stored))
    return {"file": file}


def centres(recipe):
    return [round(one.action["arm"]["mean"].mean(), -1) for one in BoundMixture.open(recipe).statistics]


@pytest.mark.parametrize("kind", ["own", "checkpoint", "checkpoint folder"])
def test_namesakes_get_their_own_in_any_order(picks, recipe, tmp_path, kind, caplog):
    pin = written(tmp_path, kind, recipe(*picks[:2], statistics={"share": "dataset"}))
    (moved := tmp_path / "pick").symlink_to(picks[0])
    assert centres(recipe({"path": picks[1], "episodes": [1]}, moved, statistics=pin)) == [20, 10]
    assert centres(recipe(picks[1], statistics=pin)) == [20]
    assert not caplog.text
    with pytest.raises(CotrainError, match=r"no one set of statistics for 'pick'.*`statistics: false`"):
        centres(recipe(picks[2], statistics=pin))
    assert centres(recipe({"path": picks[2], "statistics": False}, picks[0], statistics=pin)) == [30, 10]
    assert centres(recipe({"path": picks[2], "name": "pick-2"}, statistics=pin | {"allow_mismatch": True})) == [20]


def test_a_file_that_knows_namesakes_by_order_alone_says_so(picks, recipe, tmp_path, caplog):
    pin = written(tmp_path, "first release", recipe(*picks[:2], statistics={"share": "dataset"}))
    assert centres(recipe(*picks[:2], statistics=pin)) == [10, 20]
    assert "only by their order" in caplog.text


@pytest.mark.parametrize("kind", ["own", "processor", "checkpoint"])
@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        ([RELATIVE], [], "are of relative values, but the steps of pick give absolute values"),
        ([], [RELATIVE | {"dims": [1]}], r"are of absolute values, but .* relative values in dimension\(s\) 1"),
        ([], [FRACTION], "were taken with no steps, and pick has .*gripper_fraction.* miss 100% of the state part"),
    ],
)
def test_statistics_of_other_steps_are_refused(picks, recipe, tmp_path, kind, then, now, message):
    pin = written(tmp_path, kind, recipe(picks[0], steps=then))
    with pytest.raises(CotrainError, match=f"{tmp_path.name}.*{message}"):
        BoundMixture.open(recipe(picks[0], steps=now, statistics=pin))


def test_other_steps_that_give_the_same_units_are_allowed(picks, recipe, tmp_path, caplog):
    pin = written(tmp_path, "own", recipe(picks[0], steps=[FRACTION]))
    BoundMixture.open(recipe(picks[0], steps=[FRACTION | {"dims": [0, 1, 2]}], statistics=pin))
    assert not caplog.text
    BoundMixture.open(recipe(picks[1], steps=[FRACTION | {"closed": 10, "open": 50}], statistics=pin))
    assert "Make sure that both give the same units for: state 'arm', action 'arm'." in caplog.text


@pytest.mark.parametrize("kind", ["dreamzero", "first release"])
def test_a_file_that_names_no_steps_is_judged_by_the_data(picks, recipe, tmp_path, kind, caplog):
    pin = written(tmp_path, kind, recipe(picks[0], steps=[RELATIVE]))
    BoundMixture.open(recipe(picks[0], steps=[RELATIVE], statistics=pin))
    assert not caplog.text
    with pytest.raises(CotrainError, match=r"miss 100% of the action part 'arm' in pick\. They may be of relative"):
        BoundMixture.open(recipe(picks[0], statistics=pin))


def tracking(root, scale=1.0):
    """A joint that goes to and fro around 0, so that its relative actions lie within its absolute range."""
    values = scale * np.sin(np.arange(201)[:, None] / 20 + np.arange(3))
    return dataset_of(root, {"observation.state": values[:-1], "action": values[1:]}, size=(2, 2))


@pytest.mark.parametrize("kind", ["dreamzero", "first release"])
def test_absolute_statistics_under_relative_actions_are_noticed(recipe, tmp_path, kind, caplog):
    pin = written(tmp_path, kind, recipe(root := tracking(tmp_path / "pick")))
    BoundMixture.open(recipe(root, statistics=pin))
    assert not caplog.text
    with pytest.raises(CotrainError, match="'arm' have the state's range, as those of absolute actions do"):
        BoundMixture.open(recipe(root, steps=[RELATIVE], statistics=pin))


def test_the_same_steps_are_still_judged_by_the_data(recipe, tmp_path, caplog):
    radians, degrees = tracking(tmp_path / "radians"), tracking(tmp_path / "degrees", 57.3)
    for then, now, settings, message in [
        (radians, degrees, {}, "of the action part 'arm' in degrees. They may be of other motion, or in other units"),
        (degrees, radians, {}, "over ten times as large as the state and the action in radians"),
        (radians, radians, {"window": {"block_steps": 60}}, "of the action part 'arm' in radians"),
    ]:
        pin = written(tmp_path, "own", recipe(then, steps=[RELATIVE]))
        with pytest.raises(CotrainError, match=f"{message}.*allow_mismatch"):
            BoundMixture.open(recipe(now, steps=[RELATIVE], statistics=pin, **settings))
        BoundMixture.open(recipe(now, steps=[RELATIVE], statistics=pin | {"allow_mismatch": True}, **settings))
        assert message in caplog.text


def test_a_checkpoint_without_a_stream_is_named(picks, recipe, tmp_path):
    torch.save({"state_dict": {}}, tmp_path / "weights.ckpt")
    for name, message in (("weights.ckpt", "holds no CotrainDataModule state"), ("absent.ckpt", "Check the path")):
        with pytest.raises(CotrainError, match=f"{name}.*{message}"):
            BoundMixture.open(recipe(picks[0], statistics={"file": tmp_path / name}))


def test_files_that_datasets_share_are_read_once(picks, recipe, tmp_path, monkeypatch):
    pin, reads = written(tmp_path, "own", recipe(picks[0])), []
    (bad := tmp_path / "bad.yaml").write_text("datasets: {a: [0], b: [1], c: []}")
    for module, name in ((statistics, "read_json"), (episode_lists, "read_named_yaml")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda file, *rest, real=real: reads.append(str(file)) or real(file, *rest))
    entries = [{"path": picks[0], "name": name, "exclude_episodes": bad} for name in "abc"]
    mixture = BoundMixture.open(recipe(*entries, statistics=pin))
    assert [dataset.index.ids.tolist() for dataset in mixture.datasets] == [[1], [0], [0, 1]]
    assert sorted(reads) == [str(bad), str(pin["file"])]
    np.testing.assert_array_equal(*(one.action["arm"]["q99"] for one in mixture.statistics[:2]))


@pytest.mark.parametrize(("text", "warnings"), [("", 1), ("# nothing\n", 1), ("[]", 0)])
def test_an_empty_list_of_episodes_is_noticed(picks, recipe, tmp_path, caplog, text, warnings):
    (bad := tmp_path / "bad.yaml").write_text(text)
    BoundMixture.open(recipe({"path": picks[0], "exclude_episodes": bad}))
    assert caplog.text.count("bad.yaml is empty") == warnings
