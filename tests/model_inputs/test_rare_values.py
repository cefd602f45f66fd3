"""An action dimension that moves must not decode to a constant."""

import json

import numpy as np
import pytest

from cotrain import CotrainStream, Processor
from cotrain.steps.normalize import quantiles_in_effect
from tests.model_inputs.generated import arm, dataset_of

# By dimension. Each rests for all but two of 300 rows; the last never moves.
RESTS = np.array([0, 0.5, 0, 90, -3, 0.999, 7])
MOVES = np.array([[0.03, 0.25, 40, 80, -5, 50, 7], [-0.01, 0.75, -2, 85, 2, 20, 7]])


@pytest.fixture(scope="module")
def actions():
    values = np.tile(RESTS, (300, 1))
    values[3:5] = MOVES
    return values.astype(np.float32).astype(float)


@pytest.fixture(scope="module")
def roots(tmp_path_factory, actions):
    """One dataset that moves, and one that only rests."""
    columns = [{"observation.state": 0 * values, "action": values} for values in (actions, actions[-30:])]
    return [dataset_of(tmp_path_factory.mktemp("data"), one, size=(2, 2)) for one in columns]


@pytest.fixture
def stream(small_recipe):
    def make(*roots, mode="q99", steps=(), **settings):
        entries = [{"path": root, "embodiment": arm(normalize=mode, steps=steps)} for root in roots]
        return CotrainStream(small_recipe(*entries, **settings))

    return make


def decoded(processor, action):
    return processor.decode(action, {"observation.state": np.zeros((1, 2, 7))})["arm"][0]


@pytest.mark.parametrize("per_horizon", [False, True])
def test_with_computed_statistics(roots, actions, stream, tmp_path, per_horizon):
    steps = [{"step": "relative_action", "parts": ["arm"]}] * per_horizon
    data = stream(roots[0], steps=steps, statistics={"per_horizon": per_horizon})
    data.processor().save(tmp_path)
    action = data.sample()["action"]
    assert action.abs().max() <= 1
    np.testing.assert_allclose(decoded(Processor.load(tmp_path), action), actions[:12], atol=1e-5)
    np.testing.assert_array_equal(action[0, :, :2], actions[:12, :2])  # as ever, where that lost nothing
    np.testing.assert_allclose(decoded(data.processor(), action + 9)[3, [0, 6]], [0.03, 7])  # never past the data


@pytest.mark.parametrize("mode", ["q99", "min_max", "mean_std", "scale"])
def test_with_pinned_statistics_in_which_it_was_constant(roots, actions, stream, tmp_path, mode):
    (resting := stream(roots[1], mode=mode)).processor().save(tmp_path)
    data = stream(*roots, mode=mode, statistics={"file": tmp_path})
    action = data.sample(0)["action"]
    np.testing.assert_allclose(decoded(data.processor(1), action), actions[:12], atol=1e-4)
    keeps_its_number = [0, 1, 2, 3, 6]  # the others had no room on the side to which they move
    np.testing.assert_array_equal(*(one[0, 0, keeps_its_number] for one in (action, resting.sample()["action"])))


def test_a_processor_saved_without_the_ranges_gives_its_old_numbers(roots, stream, tmp_path):
    stream(roots[0]).processor().save(tmp_path)
    stored = json.loads((tmp_path / "processor.json").read_text())
    for key in ("rare_min", "rare_max"):
        del stored["statistics"]["action"]["arm"][key]
    (tmp_path / "processor.json").write_text(json.dumps(stored))
    np.testing.assert_allclose(decoded(Processor.load(tmp_path), np.full((1, 12, 7), 0.3)), [RESTS] * 12, atol=1e-6)


def test_the_plain_formula_decodes_alike_with_the_quantiles_in_effect(roots, actions, stream):
    data = stream(roots[0])
    low, high = quantiles_in_effect(data.mixture.statistics[0].action["arm"]).values()
    action = data.sample()["action"][0, :, :7].double().numpy()
    np.testing.assert_allclose((action + 1) / 2 * (high - low) + low, actions[:12], atol=1e-5)
