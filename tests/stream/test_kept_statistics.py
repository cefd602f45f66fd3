"""A resumed run keeps its checkpoint's statistics and embodiment ids."""

import json
import re
from itertools import count

import numpy as np
import pytest
import torch

from cotrain import CotrainError, CotrainStream
from cotrain.recipe.embodiment import stable_id
from cotrain.steps.normalize import RARE_RANGE
from tests.model_inputs.generated import arm, dataset_of, motion_columns

RELATIVE = [{"step": "relative_action", "parts": ["arm"]}]


@pytest.fixture(scope="module")
def picks(tmp_path_factory):
    """Three datasets of one robot, all in folders called `pick`. The first's last action dimension never moves."""
    roots = []
    for number in range(3):
        episodes = [motion_columns(seed + 2 * number) for seed in range(2)]
        episodes = [{name: values * (1 + number) for name, values in one.items()} for one in episodes]
        for episode in episodes:
            episode["action"][:, 2] *= bool(number)
        roots.append(dataset_of(tmp_path_factory.mktemp("lab") / "pick", *episodes))
    return roots


@pytest.fixture
def stream(small_recipe):
    def make(*entries, state=None, **overrides):
        entries = [{"embodiment": arm(), **(one if isinstance(one, dict) else {"path": one})} for one in entries]
        made = CotrainStream(small_recipe(*entries, allow_changed_resume=True, **overrides))
        if state:
            made.load_state_dict(json.loads(json.dumps(state)))
        return made

    return make


def numbers(stream, dataset, kind="action"):
    return stream.mixture.statistics[dataset][kind]["arm"]["q99"].tolist()


def ids(stream):
    return [int(stream.sample(dataset)["embodiment_id"]) for dataset in stream.dataset_names]


def same_motion(one, other):
    return all(torch.equal(one[key], other[key]) for key in ("state", "action", "embodiment_id"))


@pytest.mark.parametrize("version", [1, 2])
def test_adding_a_dataset_leaves_the_old_data_as_it_was(picks, stream, version, caplog):
    before = stream(picks[0])
    assert not same_motion(stream(picks[2], picks[0]).sample(1), before.sample(0))
    state = before.state_dict() | {"version": version, "locations": {}}
    with pytest.raises(CotrainError, match="allow_mismatch"):
        stream(picks[2], picks[0], state=state)
    for _ in range(2):  # and the resumed run's own checkpoint, with no change
        after = stream(picks[2], picks[0], state=state, statistics={"allow_mismatch": True})
        assert same_motion(after.sample(1), before.sample(0))
        assert numbers(after, 0) == numbers(before, 0)
        state = after.state_dict()
    assert "pick: the checkpoint's statistics are kept, and miss" in caplog.text
    # What never moved before, and does in the new dataset, is not lost.
    decoded = after.processor(0).decode(after.sample(0)["action"])["arm"]
    np.testing.assert_allclose(decoded[0, :, 2], 3 * motion_columns(4)["action"][:12, 2], atol=1e-5)


def test_excluding_episodes_and_reordering_namesakes_keeps_each_ones_own(picks, stream):
    apart = {"statistics": {"share": "dataset"}}
    before = stream(*picks[:2], **apart)
    entries = picks[2], {"path": picks[1], "exclude_episodes": [0]}, picks[0]
    after = stream(*entries, state=before.state_dict(), **apart)
    assert [numbers(after, at) for at in range(3)] == [
        numbers(stream(picks[2]), 0),
        numbers(before, 1),
        numbers(before, 0),
    ]


def test_a_dataset_in_place_of_all_the_old_ones_takes_their_embodiments(picks, stream):
    before = stream(picks[1])
    other = {"path": picks[0], "name": "other", "embodiment": arm(name="other")}
    after = stream({"path": picks[2], "name": "new"}, other, state=before.state_dict())
    assert numbers(after, 0) == numbers(before, 0)
    assert numbers(after, 1) == numbers(stream(picks[0]), 0)


def test_the_recipe_may_pin_others_and_then_opt_out(picks, stream, tmp_path):
    (pinned := stream(picks[2])).processor().save(tmp_path)
    after = stream(picks[1], state=stream(picks[1]).state_dict(), statistics={"file": tmp_path})
    assert numbers(after, 0) == numbers(pinned, 0)
    assert numbers(stream(picks[1], state=after.state_dict()), 0) == numbers(pinned, 0)
    own = stream({"path": picks[1], "statistics": False}, state=after.state_dict(), statistics={"file": tmp_path})
    assert numbers(own, 0) == numbers(stream(picks[1]), 0)


def test_only_the_parts_that_other_steps_make_get_new_statistics(picks, stream, caplog):
    before, entries = stream(picks[1]), [{"path": root, "embodiment": arm(steps=RELATIVE)} for root in picks[1:]]
    after = stream(*entries, state=before.state_dict())
    assert numbers(after, 0, "state") == numbers(after, 1, "state") == numbers(before, 0, "state")
    assert numbers(after, 0) == numbers(after, 1) == numbers(stream(*entries), 0)
    assert "get new statistics: action 'arm'." in caplog.text


def test_what_the_kept_statistics_lose_of_the_same_data_is_said(stream, tmp_path, caplog):
    values = np.sin(np.arange(301)[:, None] / 20 + np.arange(3)) * [1, 1, 0]
    action = values[1:].copy()
    action[7, 2] = 0.03
    root = dataset_of(tmp_path, {"observation.state": values[:-1], "action": action}, size=(2, 2))
    state = stream(entry := {"path": root, "embodiment": arm(steps=RELATIVE)}).state_dict()
    stream(entry, state=state)
    assert not caplog.text
    stream(entry, state=state, window={"block_steps": 60})  # longer blocks go further from their state
    assert re.search(r"statistics are kept, and miss \d+% of the action part 'arm'", caplog.text)
    [processor] = state["processors"].values()
    for key in RARE_RANGE:  # as the first release stored them
        del processor["statistics"]["action"]["arm"][key]
    stream(entry, state=state)
    assert "decode these actions to a constant although they move: arm[2]." in caplog.text


def test_a_new_embodiment_takes_no_id_that_the_model_has_seen(picks, stream):
    rival = next(name for number in count() if stable_id(name := f"a{number}") == stable_id("arm"))
    before, entries = stream(picks[0]), [picks[0], {"path": picks[1], "embodiment": arm(name=rival)}]
    assert ids(stream(*entries))[1] == ids(before)[0]  # the first by name wins it in a new run
    old, new = ids(stream(*entries, state=before.state_dict()))
    assert old == ids(before)[0] != new
    assert ids(stream(entries[1], state=before.state_dict())) != ids(before)
    assert ids(stream({"path": picks[0], "embodiment_id": 3}, state=before.state_dict())) == [3]


def test_loaders_made_earlier_and_evaluation_use_the_checkpoints_statistics(picks, stream):
    entry = {"path": picks[1], "validation_episodes": [1]}
    next(before := stream(entry))
    after = stream(entry, picks[2])
    [loader] = after.validation_loaders()
    after.evaluate_with(before.state_dict())
    assert same_motion(next(iter(loader)), next(iter(before.validation_loaders()[0])))
    assert after.position == 0


def test_a_refused_state_changes_nothing(picks, stream, small_recipe):
    strict = CotrainStream(small_recipe(*({"path": root, "embodiment": arm()} for root in picks)))
    state = strict.state_dict()
    with pytest.raises(CotrainError, match="number of datasets: 1 -> 3"):
        strict.load_state_dict(stream(picks[0]).state_dict())
    assert strict.state_dict() == state


def test_a_first_release_state_is_checked_for_what_its_fingerprint_missed(picks, small_recipe):
    def with_rotation(rotation):
        action = [{"name": "arm", "column": "action", "rotation": rotation}]
        return CotrainStream(small_recipe({"path": picks[0], "embodiment": arm(action=action)}))

    state = with_rotation("axis_angle").state_dict() | {"version": 1}
    del state["fingerprint"]["datasets.0.parts"]
    with_rotation("axis_angle").load_state_dict(state)
    with pytest.raises(CotrainError, match=r"datasets.0.parts: .*axis_angle.* -> .*euler_angles_rpy"):
        with_rotation("euler_angles_rpy").load_state_dict(state)
