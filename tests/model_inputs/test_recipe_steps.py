"""Steps named in recipes, from the dataset to the batch and back."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from cotrain import CotrainError, Processor
from cotrain.steps import PartStep, Step, register_step
from cotrain.steps.base import REGISTERED
from tests.model_inputs.generated import CAMERA, arm, chain_of, dataset_of, first, motion_columns


@pytest.fixture(autouse=True)
def registry():
    before = dict(REGISTERED)
    yield
    REGISTERED.clear()
    REGISTERED.update(before)


def register_times(power=1):
    @register_step("times")
    class Times(PartStep):
        factor: float

        def encode(self, values):
            return values * self.factor**power

        def decode(self, values):
            return values / self.factor**power


def test_a_users_step_named_in_yaml(tmp_path, small_data):
    columns = motion_columns()
    (tmp_path / "mine.yaml").write_text(
        "state: [{name: arm, column: observation.state}]\n"
        "action: [{name: arm, column: action}]\n"
        "steps: [{step: times, parts: [arm], dims: [1], factor: 10}]\n"
        "normalize: {default: none, action: {arm: mean_std}}\n"
    )
    entry = {"path": dataset_of(tmp_path / "data", columns), "embodiment": tmp_path / "mine.yaml"}
    for power in (1, 2):  # the second is an edit to the step's code, which the cached statistics must not outlive
        register_times(power)
        data = small_data(entry)
        sample, action = first(data.sample()), columns["action"]
        assert sample["state"][0, :3] == pytest.approx(columns["observation.state"][0] * [1, 10**power, 1])
        assert sample["action"][:, :3] == pytest.approx(((action - action.mean(0)) / action.std(0))[:12], abs=1e-5)
    data.processor().save(tmp_path / "saved")
    assert Processor.load(tmp_path / "saved").decode(sample["action"])["arm"] == pytest.approx(action[:12], abs=1e-5)
    del REGISTERED["times"]
    with pytest.raises(CotrainError, match=r"processor.json.*import the module that registers it"):
        Processor.load(tmp_path / "saved")


def test_a_step_that_breaks_its_declared_shapes_is_refused():
    @register_step("narrow")
    class Narrow(Step):
        def forward(self, motion, space):
            return motion.with_parts("action", {"a": motion.action["a"][..., :1]})

        def inverse(self, action, state, space):
            return action

    with pytest.raises(CotrainError, match="its `forward` gives action shapes"):
        chain_of({"a": 2}, "narrow")


def test_an_unfinished_step_is_refused():
    @register_step("unfinished")
    class Unfinished(PartStep):
        def encode(self, values):
            return values

    with pytest.raises(CotrainError, match="decode"):
        chain_of({"a": 2}, {"step": "unfinished", "parts": ["a"]})


def test_a_built_in_step_cannot_be_replaced():
    with pytest.raises(CotrainError, match=r"already cotrain\.steps\."):
        register_step("compose")(type("Compose", (Step,), {"__module__": __name__}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"steps": [{"step": "relative_action", "parts": ["leg"]}]}, "step 1 .* no action part 'leg'"),
        ({"normalize": {"state": {"leg": "none"}}}, "normalize.state names leg"),
        ({"state": [{"name": "arm", "column": "observation.state", "width": 4}]}, "should be 4 wide"),
        ({"state": [{"name": "arm", "column": "observation.state", "slice": [1, 9]}]}, "Fix the slice"),
    ],
)
def test_a_mismatch_names_the_dataset_at_set_up(tmp_path, small_data, keys, message):
    with pytest.raises(CotrainError, match=f"{tmp_path}.*{message}"):
        small_data({"path": dataset_of(tmp_path, motion_columns()), "embodiment": arm(**keys)})


def test_unlike_arms_land_in_the_same_columns(tmp_path, small_data):
    rng = np.random.default_rng(0)
    joints, opening = rng.normal(size=(30, 7)), rng.random((30, 1))
    robots = {
        "six": (np.hstack([joints[:, :6], 0.04 * opening, -0.04 * opening]), 6, {"closed": 0, "open": 0.04}),  # metres
        "seven": (np.hstack([joints, 1 - opening]), 7, {"closed": 1, "open": 0}),  # the share that is closed
    }
    entries = []
    for name, (values, count, gripper) in robots.items():
        parts = {
            kind: [
                {"name": "j", "column": column, "slice": [0, count]},
                {"name": "g", "column": column, "slice": [count, 8]},
            ]
            for kind, column in (("state", "observation.state"), ("action", "action"))
        }
        steps = [
            {"step": "single_arm", "joints": "j", "gripper": "g", "mirror": -1},
            {"step": "gripper_fraction", "parts": ["g"], **gripper},
        ]
        root = dataset_of(tmp_path / name, {"observation.state": values, "action": values})
        entries.append({"path": root, "embodiment": {"name": name, "steps": steps, "normalize": "min_max", **parts}})
    data = small_data(*entries)
    six, seven = (first(data.sample(name)) for name in robots)
    for key in ("state", "action"):
        assert (six[f"{key}_mask"] == np.isin(np.arange(six[key].shape[1]), [0, 1, 2, 3, 4, 5, 7])).all()
        assert (seven[f"{key}_mask"] == (np.arange(seven[key].shape[1]) < 8)).all()
        np.testing.assert_allclose(six[key], seven[key] * six[f"{key}_mask"], rtol=0, atol=1e-6)
    for (name, (values, *_)), sample in zip(robots.items(), (six, seven), strict=True):
        processor = data.processor(name)
        assert processor.flat_action(processor.decode(sample["action"])) == pytest.approx(values[:12], abs=1e-5)


@pytest.mark.parametrize(
    ("spelling", "spelt"),
    [
        ("quaternion_xyzw", lambda turns: turns.as_quat(canonical=True)),
        ("fixed_angles_xyz", lambda turns: turns.as_euler("xyz")),
    ],
)
def test_a_pose_relative_in_the_tool_frame(tmp_path, small_data, spelling, spelt):
    rng = np.random.default_rng(0)
    places, turns = rng.uniform(-1, 1, (2, 30, 3)), [Rotation.from_quat(rng.normal(size=(30, 4))) for _ in range(2)]
    state, action = (np.hstack([place, spelt(turn)]) for place, turn in zip(places, turns, strict=True))
    poses = np.tile(np.eye(4), (2, 30, 1, 1))
    poses[..., :3, :3], poses[..., :3, 3] = [turn.as_matrix() for turn in turns], places
    expected = np.linalg.inv(poses[0, [5, 11]]).repeat(6, axis=0) @ poses[1, 5:17]

    def parts(column):
        turn = {"name": "turn", "column": column, "slice": [3, state.shape[1]], "rotation": spelling}
        return [{"name": "place", "column": column, "slice": [0, 3]}, turn]

    steps = [
        {"step": "relative_action", "parts": ["place", "turn"], "frame": {"place": "turn"}},
        {"step": "rotation", "parts": ["turn"], "to": "matrix"},
    ]
    embodiment = arm(state=parts("observation.state"), action=parts("action"), steps=steps, normalize="none")
    root = dataset_of(tmp_path / "data", {"observation.state": state, "action": action})
    data = small_data({"path": root, "embodiment": embodiment})
    sample = first(data.sample(start=5))
    np.testing.assert_allclose(sample["action"][:, :3], expected[:, :3, 3], rtol=0, atol=1e-6)
    np.testing.assert_allclose(sample["action"][:, 3:12], expected[:, :3, :3].reshape(12, 9), rtol=0, atol=1e-6)

    data.processor().save(tmp_path / "saved")
    processor, seen = Processor.load(tmp_path / "saved"), {"observation.state": state[None, [5, 11]]}
    others = {CAMERA: np.zeros((1, 5, 16, 16, 3), np.uint8), "task": "pick", "action": action[None, 5:17]}
    served = processor.encode(seen | others)
    for key in ("state", "action"):
        np.testing.assert_array_equal(served[key][0], sample[key])
    decoded = processor.flat_action(processor.decode(sample["action"], seen))
    np.testing.assert_allclose(decoded, action[5:17], rtol=0, atol=1e-6)
