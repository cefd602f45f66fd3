"""A recorded episode, replayed through the runner."""

import numpy as np
import pytest
import torch

from cotrain import CotrainError, CotrainStream, PolicyRunner
from tests.painted import painted_dataset, painted_episode, read_paint

ROBOT = {
    "name": "painted",
    "state": [{"name": "arm", "column": "observation.state"}],
    "action": [{"name": "arm", "column": "action"}],
    "steps": [{"step": "relative_action", "parts": ["arm"]}],
    "normalize": "mean_std",
}
EPISODE, ROWS_PER_STEP = painted_episode(1, 120), 3
CAMERA = "observation.images.front"


@pytest.fixture
def stream(tmp_path, small_recipe):
    entry = {"path": painted_dataset(tmp_path, (120, 120)), "embodiment": ROBOT}
    return CotrainStream(small_recipe(entry, window={"rate": 5, "history": [-4, -1]}))


def observations(steps):
    """As a camera does, it gives each picture in the same buffer."""
    picture = np.empty_like(EPISODE.videos[CAMERA][0])
    for row in range(0, steps * ROWS_PER_STEP, ROWS_PER_STEP):
        picture[:] = EPISODE.videos[CAMERA][row]
        state = EPISODE.columns["observation.state"][row]
        yield row, {CAMERA: picture, "observation.state": state, "action": np.ones(4), "task": EPISODE.tasks[row]}


@pytest.mark.parametrize(("execute_steps", "predictions"), [(None, 4), (1, 24), (5, 5), (8, 3), (12, 2)])
def test_it_gives_the_recorded_actions_and_the_inputs_of_training(stream, execute_steps, predictions):
    asked = []

    def predict(inputs):
        asked.append(row)
        trained = stream.sample(0, 1, row)
        assert "action" not in inputs
        for key in ("history_state", "history_action", "history_mask", "text"):
            torch.testing.assert_close(inputs[key], trained[key], atol=1e-4, rtol=0)
        torch.testing.assert_close(inputs["state"], trained["state"][:, :1])
        assert np.array_equal(read_paint(inputs["history_images"]), read_paint(trained["history_images"]))
        return trained["action"]

    runner = PolicyRunner(stream.processor(), predict, execute_steps)
    for _ in range(2):
        runner.reset()
        for row, observation in observations(24):
            np.testing.assert_allclose(runner.step(observation)["arm"], EPISODE.columns["action"][row], atol=1e-5)
    assert len(asked) == 2 * predictions


def test_it_keeps_frames_a_stride_apart(stream):
    seen = []

    def predict(inputs):
        seen.append((read_paint(inputs["images"])[0, :, 0].tolist(), inputs["frame_mask"][0].tolist()))
        return np.zeros((1, 6, 32))

    runner = PolicyRunner(stream.processor(), predict, 4, frames=3)
    for _, observation in observations(9):
        runner.step(observation)
    assert seen == [([0, 0, 0], [False, False, True]), ([0, 3, 12], [False, True, True]), ([6, 15, 24], [True] * 3)]


def test_the_processor_says_how_to_drive_it(stream):
    processor = stream.processor()
    assert (processor.window.block_steps, processor.history_offsets) == (6, (-4, -1))
    assert (processor.steps_per_second, processor.frames_per_second) == (5, 5 / 3)


@pytest.mark.parametrize("shape", [(6, 32), (2, 6, 32), (1, 3, 32)])
def test_a_prediction_of_the_wrong_shape_is_refused(stream, shape):
    runner = PolicyRunner(stream.processor(), lambda inputs: np.zeros(shape), 4)
    with pytest.raises(CotrainError, match="shape"):
        runner.step(next(observations(1))[1])


def test_errors_are_in_the_robots_units(tmp_path, small_recipe):
    turn = {"name": "turn", "column": "action", "slice": [1, 4], "rotation": "fixed_angles_xyz"}
    robot = ROBOT | {"action": [*ROBOT["action"], turn]}
    stream = CotrainStream(small_recipe({"path": painted_dataset(tmp_path), "embodiment": robot, "episodes": [0, 2]}))
    batch, processor = stream.sample(0, 2, 30), stream.processor()  # whose last steps are padding
    scale = (
        processor.decode(np.ones(32), {"state.arm": np.zeros(4)}),
        processor.decode(np.zeros(32), {"state.arm": np.zeros(4)}),
    )
    predicted = batch["action"].clone()
    predicted[..., 2] += 0.4 / (scale[0]["arm"][2] - scale[1]["arm"][2])
    predicted[..., 6] += (2 * np.pi + 0.3) / (scale[0]["turn"][2] - scale[1]["turn"][2])
    errors = stream.action_errors(predicted, batch)
    assert {name: float(error) for name, error in errors.items()} == pytest.approx({"arm": 0.1, "turn": 0.3}, abs=1e-4)


def test_asking_for_the_raw_state_blocks_no_resume(stream):
    next(stream)
    asking = CotrainStream(stream.recipe, extras=["raw_state"], state=stream.state_dict())
    assert torch.equal(next(asking)["action"], next(stream)["action"])
    stream.load_state_dict(asking.state_dict())
