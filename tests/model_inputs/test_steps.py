"""Each step against values worked out by hand, round trips, and mismatches at set-up."""

import copy

import numpy as np
import pytest

from cotrain import CotrainError
from cotrain.steps import Motion
from tests.model_inputs.generated import chain_of, random_motion

ARMS = {"step": "dual_arm", "left_joints": "lj", "left_gripper": "lg", "right_joints": "rj", "right_gripper": "rg"}
ARM = {"step": "single_arm", "joints": "j", "gripper": "g"}
TURN = {"width": 3, "rotation": "axis_angle"}


def relative(*parts, **settings):
    return {"step": "relative_action", "parts": parts, **settings}


def check_round_trip(chain, motion):
    before = copy.deepcopy(motion)
    encoded = chain.forward(motion)
    predicted = chain.output.join("action", encoded.action)
    decoded = chain.inverse(chain.output.split("action", predicted), motion.state)
    assert list(decoded) == list(motion.action)
    for name, values in before.action.items():
        np.testing.assert_allclose(decoded[name], values, rtol=0, atol=1e-5, err_msg=f"{name} in {chain.steps}")
    np.testing.assert_equal(vars(motion), vars(before))
    np.testing.assert_equal(chain.final_state(motion.state, len(predicted)), encoded.state)


def random_step(space, rng, number):
    names = list(space.action)
    name, other = (str(one) for one in rng.choice(names, 2))
    part = space.action[name]
    only = [None, "state", "action"][rng.integers(3)]
    if part.rotation:
        to = str(rng.choice(["quaternion", "quaternion_xyzw", "rotation_6d", "matrix", "euler_angles_ypr"]))
        return relative(name) if rng.random() < 0.4 else {"step": "rotation", "parts": [name], "to": to, "only": only}
    dims = rng.permutation(part.width)[: rng.integers(part.width) + 1].tolist()
    closed = float(rng.choice([-20, 20]))  # wide enough to clip nothing
    return [
        relative(name, dims=dims),
        {"step": "gripper_fraction", "parts": [name], "dims": dims, "closed": closed, "open": -closed, "only": only},
        {"step": "compose", "parts": [name, other], "into": f"whole{number}"},
        ARM,
    ][rng.integers(4)]


def test_random_chains_round_trip():
    parts, used = {"g": 1, "turn": TURN, "j": 6, "base": 2}, []
    for seed in range(80):
        rng, steps = np.random.default_rng(seed), []
        chain = chain_of(parts)
        for number in range(7):
            step = random_step(chain.output, rng, number)
            try:
                chain = chain_of(parts, *steps, step)
            except CotrainError:  # as for a part that is relative already
                continue
            steps.append(step)
        check_round_trip(chain, random_motion(chain, rng))
        used += [step["step"] for step in steps]
    assert min(map(used.count, ("relative_action", "gripper_fraction", "compose", "single_arm", "rotation"))) > 15


def test_compose():
    chain = chain_of({"a": 1, "b": 2, "c": 1}, {"step": "compose", "parts": ["c", "b"], "into": "cb"})
    raw = chain.spaces[0]
    motion = Motion(raw.split("state", np.array([[1.0, 2, 3, 4]])), raw.split("action", np.array([[[5.0, 6, 7, 8]]])))
    encoded = chain.forward(motion)
    assert chain.output.join("state", encoded.state).tolist() == [[1, 4, 2, 3]]
    assert chain.output.join("action", encoded.action).tolist() == [[[5, 8, 6, 7]]]
    check_round_trip(chain, motion)


def test_relative_actions_subtract_their_own_blocks_state():
    step = relative("go", dims=[0, -1], reference={"go": "at"}, reference_dims=[1, 0])
    chain = chain_of({"at": 2}, step, action={"go": 3})
    motion = Motion({"at": np.array([[1.0, 2.0], [10.0, 20.0]])}, {"go": np.full((2, 2, 3), 100.0)})
    assert chain.forward(motion).action["go"].tolist() == [[[98, 100, 99]] * 2, [[80, 100, 90]] * 2]
    check_round_trip(chain, motion)


def through(step, values):
    """What the step makes of one-wide actions, and what decoding makes of that."""
    chain = chain_of({"g": 1}, {"parts": ["g"], **step})
    motion = Motion({"g": np.zeros((1, 1))}, {"g": np.array(values, float).reshape(1, -1, 1)})
    encoded = chain.forward(motion).action
    return encoded["g"].ravel().tolist(), chain.inverse(encoded, motion.state)["g"].ravel().tolist()


def test_gripper_fraction_loses_what_lies_beyond_its_range():
    step = {"step": "gripper_fraction", "closed": 2, "open": 10}
    assert through(step, [0, 2, 4, 10, 11]) == ([0, 0, 0.25, 1, 1], [2, 2, 4, 10, 10])
    assert through(step | {"closed": 10, "open": 2}, [0, 4, 11]) == ([1, 0.75, 0], [2, 4, 10])


def test_snap_gripper_loses_the_openings_between():
    step = {"step": "snap_gripper", "width": 8, "threshold": 0.25}
    assert through(step, [-1, 2, 2.1, 9]) == ([0, 0, 8, 8], [0, 0, 8, 8])


@pytest.mark.parametrize("mirror", [1, -1])
def test_single_arm(mirror):
    chain = chain_of({"extra": 1, "g": 2, "j": 6}, ARM | {"mirror": mirror})
    motion = random_motion(chain, np.random.default_rng(0))
    motion.action["g"][..., 1] = mirror * motion.action["g"][..., 0]
    encoded, action = chain.forward(motion), motion.action
    expected = np.concatenate([action["j"], np.zeros((3, 4, 1)), action["g"][..., :1], action["extra"]], axis=-1)
    np.testing.assert_array_equal(chain.output.join("action", encoded.action), expected)
    assert [one.real for one in chain.output.dimensions("action")] == [True] * 6 + [False, True, True]
    check_round_trip(chain, motion)


def test_single_arm_with_five_finger_columns():
    mirror = [1, -1, -1, 0.5]
    chain = chain_of({"j": 6, "g": 5}, ARM | {"mirror": mirror})
    motion = random_motion(chain, np.random.default_rng(0))
    motion.action["g"][..., 1:] = motion.action["g"][..., :1] * mirror
    expected = np.concatenate([motion.state["j"], np.zeros((3, 1)), motion.state["g"][:, :1]], axis=-1)
    np.testing.assert_array_equal(chain.output.join("state", chain.forward(motion).state), expected)
    check_round_trip(chain, motion)
    # Where only the state has them, nothing is rebuilt.
    assert len(chain_of({"j": 6, "g": 5}, ARM, action={"j": 6, "g": 1}).output.dimensions("state")) == 8


@pytest.mark.parametrize("order", ["arms", "arms relative", "relative arms"])
def test_dual_arm_holds_a_seventh_joint_at_the_state(order):
    steps = [{"arms": ARMS, "relative": relative("lj", "rj")}[word] for word in order.split()]
    chain = chain_of({"rg": 1, "rj": 7, "lg": 1, "lj": 5}, *steps)
    motion = random_motion(chain, np.random.default_rng(0))
    encoded, state = chain.forward(motion), motion.state
    expected = np.concatenate([state["lj"], np.zeros((3, 1)), state["lg"], state["rj"][:, :6], state["rg"]], axis=-1)
    np.testing.assert_array_equal(chain.output.join("state", encoded.state), expected)
    assert [one.real for one in chain.output.dimensions("action")] == [True] * 5 + [False] + [True] * 8
    held = motion.action["rj"].copy()
    held[..., 6] = state["rj"][:, None, 6]
    decoded = chain.inverse(encoded.action, state)
    np.testing.assert_allclose(decoded["rj"], held, rtol=0, atol=1e-12)
    np.testing.assert_allclose(decoded["lj"], motion.action["lj"], rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("parts", "action", "steps", "message"),
    [
        ({"a": 1}, None, ["relativ_action"], "did you mean 'relative_action'"),
        ({"a": 1}, None, [relative("a", dim=[0])], "did you mean 'dims'"),
        ({"a": 1}, None, [relative("b")], "no action part 'b'"),
        ({"a": 1}, {"b": 1}, [relative("b")], "no state part 'b' to be relative to"),
        ({"a": 1}, None, [relative("a", reference={"b": "a"})], "`reference` names b"),
        ({"a": 2}, {"a": 3}, [relative("a")], "cannot pair"),
        ({"a": 2}, None, [relative("a", dims=[2])], "Choose from 0 to 1"),
        ({"a": 2}, None, [relative("a", dims=[1, -1])], "not distinct"),
        ({"a": 2}, None, [relative("a"), relative("a")], "step 2 .* already holds changes"),
        ({"a": {"width": 2, "absolute": False}}, None, [relative("a")], "already holds changes"),
        ({"a": TURN}, None, [relative("a", dims=[0])], "relative as a whole"),
        ({"a": TURN}, {"a": 3}, [relative("a")], "not marked as a rotation"),
        ({"j": 6, "g": 1}, {"j": 7, "g": 1}, [ARM, relative("j")], "lacks"),
        ({"a": TURN | {"width": 6}}, None, [{"step": "rotation", "parts": ["a"], "to": "matrix"}], "takes 3"),
        ({"a": TURN}, None, [{"step": "rotation", "parts": ["a", "a"], "to": "matrix"}], "listed twice"),
        ({"a": 1}, None, [{"step": "gripper_fraction", "parts": ["a"], "closed": 1, "open": 1}], "must differ"),
        ({"a": 1, "b": 1}, None, [{"step": "compose", "parts": ["a"], "into": "b"}], "names another part"),
        ({"j": 8, "g": 1}, None, [ARM], "at most 7 joints"),
        ({"j": 7, "g": 4}, None, [ARM | {"mirror": [1, -1]}], "list the 3 factor"),
        ({"p": 3, "r": 3}, None, [relative("p") | {"frame": {"p": "r"}}], "'r' is not marked as a rotation"),
        (
            {"p": 2, "r": {"width": 3, "rotation": "axis_angle"}},
            None,
            [relative("p") | {"frame": {"p": "r"}}],
            "of 3 dim",
        ),
        ({"p": 3}, None, [relative("p") | {"frame": {"q": "p"}}], "`frame` names q"),
        ({"j": 7, "g": 2}, None, [ARM], "Set `mirror"),
        ({"j": 7}, None, [ARM | {"gripper": "j"}], "named twice"),
        ({"lj": 6, "lg": 1, "rj": 6, "rg": 1}, {"lj": 7, "lg": 1, "rj": 6, "rg": 1}, [ARMS], "seventh joint"),
    ],
)
def test_mismatches_are_errors_at_set_up(parts, action, steps, message):
    with pytest.raises(CotrainError, match=message):
        chain_of(parts, *steps, action=action)
