"""What is trained is what a robot can use."""

import numpy as np
import pytest
import torch

from cotrain import CotrainError, CotrainStream
from cotrain.example.model import WorldActionModel
from tests.model_inputs.generated import dataset_of
from tests.painted import RAW, painted_dataset


@pytest.fixture
def stream(tmp_path, small_recipe):
    entry = {"path": painted_dataset(tmp_path, (20,)), "embodiment": RAW}
    return CotrainStream(small_recipe(entry, entry | {"embodiment_id": 5}, extras=["raw_state"]))


def test_another_robots_batch_is_not_decoded(stream):
    batch = stream.sample(1, 0, 0)
    assert stream.processor(1).decode(batch["action"], batch)["action"][0, 2, 0] == 2.5
    with pytest.raises(CotrainError, match="embodiment id 5"):
        stream.processor(0).decode(batch["action"], batch)


def test_views_are_split_with_colour_before_time(stream):
    images, split = stream.sample()["images"], stream.processor().split_views
    assert (split(images.movedim(-1, 1))["front"] == images.numpy()).all()
    three = images[:, :3]
    with pytest.raises(CotrainError, match="channel_axis"):
        split(three.movedim(-1, 1))
    for axis in (1, -3):
        assert (split(three.movedim(-1, axis), channel_axis=axis)["front"] == three.numpy()).all()


def test_the_example_model_does_not_see_later_states(stream):
    batch = stream.sample()
    batch["action_mask"][:, 6:] = False
    torch.manual_seed(0)
    model = WorldActionModel()

    def loss(factors):
        return model.losses(batch | {"state": batch["state"] * torch.tensor(factors)[:, None]})[1].item()

    assert loss([1, -9]) == pytest.approx(loss([1, 1]), rel=1e-6)
    assert loss([-9, 1]) != pytest.approx(loss([1, 1]), rel=1e-4)


def test_a_state_in_degrees_is_refused_by_a_model_of_radians(tmp_path, small_recipe):
    radians = np.linspace(-1.5, 1.5, 32).reshape(16, 2)
    root = dataset_of(tmp_path, {"observation.state": radians, "action": radians}, cameras=["observation.images.top"])
    processor = CotrainStream(small_recipe(root)).processor()
    seen = {"observation.images.top": np.zeros((24, 32, 3), np.uint8), "task": "wave"}
    processor.encode(seen | {"observation.state": [3.0, -3.0]})
    with pytest.raises(CotrainError, match="part 'state' reaches 57"):
        processor.encode(seen | {"observation.state": [57.0, 0.0]})
