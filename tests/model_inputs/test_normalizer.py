"""Every normalisation mode, against values worked out by hand."""

import numpy as np
import pytest

from cotrain import CotrainError
from cotrain.recipe.sample_format import SampleFormat
from cotrain.steps.normalize import MotionCodec
from cotrain.steps.space import ByPart
from tests.model_inputs.generated import embodiment_of

SPREAD = {"min": -8, "q01": -2, "mean": 1, "std": 2, "q99": 6, "max": 12}
VALUES = [-10, -2, 0.5, 4, 14]


def normalizer(modes, statistics, width=1, steps=()):
    numbers = {
        "a": {key: np.full(width, value, float) if np.isscalar(value) else value for key, value in statistics.items()}
    }
    embodiment = embodiment_of({"a": width}, steps, normalize={"default": "none", "action": modes})
    return MotionCodec.bind(
        embodiment, ByPart({}, numbers), SampleFormat(window={"block_steps": 2, "frame_stride": 1})
    ).normalizers["action"]


def column(values):
    return np.array(values, float)[:, None]


@pytest.mark.parametrize(
    ("mode", "encoded", "decoded"),
    [
        ("q99", [-1, -1, -0.375, 0.5, 1], [-2, -2, 0.5, 4, 6]),
        ("min_max", [-1, -0.4, -0.15, 0.2, 1], [-8, -2, 0.5, 4, 12]),
        ("mean_std", [-5.5, -1.5, -0.25, 1.5, 6.5], VALUES),
        ("scale", [value / 12 for value in VALUES], VALUES),
        ("binary", [0, 0, 0, 1, 1], [0, 0, 0, 1, 1]),
        ("q01_q99", [2 * (value + 2) / 8.000001 - 1 for value in VALUES], VALUES),
        ("unit", [(value + 8) / 20.000001 for value in VALUES], VALUES),
        ("none", VALUES, VALUES),
    ],
)
def test_modes(mode, encoded, decoded):
    bound = normalizer({"a": mode}, SPREAD)
    np.testing.assert_allclose(bound.forward(column(VALUES)), column(encoded), rtol=0, atol=1e-12)
    np.testing.assert_allclose(bound.inverse(column(encoded)), column(decoded), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("mode", "constant", "encoded"),
    [
        ("q99", 0.5, 0.5),
        ("q99", 3, 1),
        ("min_max", 3, 0),
        ("mean_std", 3, 3),
        ("scale", 0, 0),
        ("q01_q99", 3, -1),
        ("unit", 3, 0),
    ],
)
def test_constant_dimensions(mode, constant, encoded):
    bound = normalizer({"a": mode}, dict.fromkeys(SPREAD, constant) | {"std": 0})
    assert bound.forward(column([constant])).item() == encoded
    assert bound.inverse(column([encoded])).item() == constant


def test_decoding_does_not_clamp():
    assert normalizer({"a": "q99"}, SPREAD).inverse(column([2])).item() == 10


def test_a_mode_for_each_dimension():
    bound = normalizer({"a": ["q99", "binary", "none"]}, SPREAD, width=3)
    assert bound.forward(np.full((1, 3), 4.0)).tolist() == [[0.5, 1, 4]]


def test_each_step_of_a_block_takes_its_own_row():
    bound = normalizer({"a": "q99"}, {"q01": column([0, 0]), "q99": column([2, 4])})
    assert bound.forward(np.ones((3, 2, 1))).tolist() == [[[0], [-0.5]]] * 3
    assert bound.inverse(np.zeros((1, 1, 1))).item() == 1


@pytest.mark.parametrize("mode", ["q99", "min_max", "mean_std"])
def test_a_snapped_gripper_reaches_both_ends_however_rarely_it_closes(mode):
    snap = {"step": "snap_gripper", "parts": ["a"], "width": 0.08}
    bound = normalizer({"a": mode}, dict.fromkeys(SPREAD, 0.08), steps=[snap])
    assert bound.forward(column([0, 0.08])).tolist() == [[-1], [1]]


@pytest.mark.parametrize(
    ("modes", "statistics", "message"),
    [
        ({"b": "q99"}, SPREAD, "normalize.action names b"),
        ({"a": ["q99", "q99"]}, SPREAD, "lists 2 modes"),
        ({"a": "q99"}, {"q01": 0}, "no q99 for the action part 'a'"),
        ({"a": "q99"}, SPREAD | {"q99": np.inf}, "finite"),
        ({"a": "q99"}, SPREAD | {"q99": np.zeros(2)}, r"shape \[2\]"),
        ({"a": "q99"}, SPREAD | {"q99": np.zeros((3, 1))}, "or 2 rows"),
    ],
)
def test_mismatches_are_errors_at_set_up(modes, statistics, message):
    with pytest.raises(CotrainError, match=message):
        normalizer(modes, statistics)
