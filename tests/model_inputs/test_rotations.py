"""Rotations, against formulas written out here."""

from typing import get_args

import numpy as np
import pytest

from cotrain.recipe.embodiment import Rotation
from cotrain.steps import Motion
from cotrain.steps.rotations import from_matrices, rotation_width, to_matrices
from tests.model_inputs.generated import chain_of

SPELLINGS = get_args(Rotation)
AXES = dict(zip("rpy", np.eye(3), strict=True))


def about(axis, angle):
    """Rodrigues' formula."""
    cross = np.cross(np.eye(3), axis / np.linalg.norm(axis))
    return np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross


def euler(letters, angles):
    return np.linalg.multi_dot([about(AXES[letter], angle) for letter, angle in zip(letters, angles, strict=True)])


def hard_rotations(seed):
    """Random ones, those near 0 and 180 degrees, and those near gimbal lock in every order of axes."""
    rng = np.random.default_rng(seed)
    gaps = [0, 1e-12, 1e-9, 1e-7, -1e-7, 1e-6, 1e-5, 1e-3]
    turns = [about(rng.normal(size=3), angle - gap) for angle in (0, 1, np.pi) for gap in gaps]
    turns += [about(axis, np.pi) for axis in AXES.values()]
    for letters in (name[-3:] for name in SPELLINGS if name.startswith("euler")):
        for middle in (sign * np.pi / 2 - gap for sign in (1, -1) for gap in gaps):
            turns.append(euler(letters, [rng.uniform(-3, 3), middle, rng.uniform(-3, 3)]))
    return rng.permutation(turns)


def test_conventions():
    axis, angle = np.array([1, 2, 2]) / 3, 4.0  # past half a turn, so that w would be negative
    matrix, (x, y, z), w = about(axis, angle), -axis * np.sin(angle / 2), -np.cos(angle / 2)
    spelt = {
        "axis_angle": axis * (angle - 2 * np.pi),
        "quaternion": np.array([w, x, y, z]),
        "quaternion_xyzw": np.array([x, y, z, w]),
        "rotation_6d": matrix[:2].ravel(),
        "rotation_6d_columns": matrix.T[:2].ravel(),
        "matrix": matrix.ravel(),
    }
    pairs = [(name, values, matrix) for name, values in spelt.items()]
    angles = np.array([0.3, -0.7, 2.0])
    pairs += [(name, angles, euler(name[-3:], angles)) for name in SPELLINGS if name.startswith("euler")]
    pairs += [("fixed_angles_xyz", angles, euler("ypr", angles[::-1]))]
    assert len(pairs) == len(SPELLINGS)
    for name, values, expected in pairs:
        np.testing.assert_allclose(to_matrices(values, name), expected, rtol=0, atol=1e-12, err_msg=name)
        np.testing.assert_allclose(from_matrices(expected, name), values, rtol=0, atol=1e-12, err_msg=name)


@pytest.mark.filterwarnings("ignore:Gimbal lock")  # pytest drops the filter that the package sets
@pytest.mark.parametrize("source", SPELLINGS)
@pytest.mark.parametrize("is_relative", [False, True])
def test_hard_rotations_round_trip(source, is_relative):
    turns = hard_rotations(0)
    motion = Motion({"r": from_matrices(hard_rotations(1), source)}, {"r": from_matrices(turns[:, None], source)})
    motion.state["r"][::2] = from_matrices(np.eye(3), source)  # so that relative rotations are hard ones too
    for target in SPELLINGS:
        steps = [{"step": "rotation", "parts": ["r"], "to": target}]
        steps += [{"step": "relative_action", "parts": ["r"]}] * is_relative
        chain = chain_of({"r": {"width": rotation_width(source), "rotation": source}}, *steps)
        predicted = chain.forward(motion).action["r"].astype(np.float32).astype(np.float64)
        decoded = chain.inverse({"r": predicted}, motion.state)["r"]
        # At these rotations several spellings are equally right, so compare the rotations themselves.
        np.testing.assert_allclose(to_matrices(decoded, source)[:, 0], turns, rtol=0, atol=1e-5, err_msg=target)


def test_a_relative_rotation_is_composed_in_the_states_frame():
    state, change = about(AXES["r"], np.pi / 2), about(AXES["y"], 0.25)
    chain = chain_of(
        {"r": {"width": 9, "rotation": "matrix"}},
        {"step": "relative_action", "parts": ["r"]},
        action={"r": {"width": 3, "rotation": "axis_angle"}},
    )
    motion = Motion({"r": state.reshape(1, 9)}, {"r": from_matrices((state @ change)[None, None], "axis_angle")})
    assert chain.forward(motion).action["r"].ravel() == pytest.approx([0, 0, 0.25])


@pytest.mark.parametrize("name", ["quaternion", "rotation_6d", "matrix"])
def test_a_rough_prediction_becomes_a_proper_rotation(name):
    matrices = to_matrices(np.random.default_rng(0).normal(size=(50, rotation_width(name))), name)
    assert np.abs(matrices @ matrices.swapaxes(1, 2) - np.eye(3)).max() < 1e-9
    assert np.linalg.det(matrices) == pytest.approx(1)


def test_what_spells_no_rotation_is_nan():
    assert np.isnan(to_matrices(np.zeros(4), "quaternion")).all()
    for parallel in ([1.0, 0, 0, 2, 0, 0], [0.1, 0.2, 0.3, 0.3, 0.6, 0.9], [0.0, 0, 0, 1, 0, 0]):
        assert np.isnan(from_matrices(to_matrices(np.array(parallel), "rotation_6d"), "axis_angle")).all()
