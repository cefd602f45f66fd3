"""One narrow DreamZero on canvases and windows of several shapes."""

import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cotrain import CotrainStream
from cotrain.integrations.dreamzero import DreamZeroPolicy
from tests.dreamzero.narrow import CANVAS, HEAD, composed
from tests.dreamzero.running import launched, observation, run
from tests.dreamzero.test_experiment import RUN
from tests.stream.recording import digests

PATCH = {"5B": 32, "14B": 16}  # pixels a side, in a token
OWN_SIZE = [f"{HEAD}.target_video_height=0", f"{HEAD}.target_video_width=0"]


@pytest.fixture(scope="module", params=["5B", "14B"])
def size(request):
    return request.param


@pytest.fixture(scope="module")
def shaped(recipe, size, tmp_path_factory):
    """DROID has 2 tokens a frame, `cr5` 6, and the human video 1 and two blocks."""
    keys, side = json.loads(recipe.read_text()), PATCH[size]
    droid, cr5, human = keys["datasets"]
    own = [
        cr5 | {"video": {"height": 2 * side, "width": 3 * side}},
        human | {"video": {"height": side, "width": side}, "window": {"blocks": 2}},
    ]
    path = tmp_path_factory.mktemp("shaped") / "mix.yaml"
    path.write_text(
        json.dumps(
            keys | {"datasets": [droid, *own], "video": {"height": side, "width": 2 * side}, "batching": "by_shape"}
        )
    )
    return path


def gradient(model, *losses):
    model.zero_grad()
    sum(losses).backward()
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None])


def test_each_sample_gets_the_loss_and_gradient_of_a_model_built_for_its_shape(line, size, shaped):
    from hydra.utils import instantiate

    def model_of(*words):
        torch.manual_seed(0)
        model = instantiate(composed([*line(size), "train_architecture=full", *words]).model)
        assert model.action_head.model.gradient_checkpointing
        return model

    stream = CotrainStream(shaped, has_real_action_as_column=True)
    samples = [stream.sample("cr5", 2, 20), stream.sample("human", 0, 0), stream.sample("droid_mini", 0, 10)]
    assert samples[0]["state"].shape[1] < 4
    shared, expected, gradients = model_of(*OWN_SIZE * (size == "5B")), [], []
    for sample in samples:
        height, width = sample["images"].shape[2:4]
        target = [f"{HEAD}.target_video_height={height}", f"{HEAD}.target_video_width={width}"] * (size == "5B")
        built = model_of(f"frame_seqlen={height * width // PATCH[size] ** 2}", *target)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("cotrain.integrations.dreamzero.shapes._set_tokens", lambda *_: None)
            expected.append(run(built, sample)["loss"])
            gradients.append(gradient(built, expected[-1]))
    losses = [run(shared, sample)["loss"] for sample in samples]
    torch.testing.assert_close(losses, expected, rtol=0, atol=0)
    torch.testing.assert_close(gradient(shared, *losses), sum(gradients), rtol=1e-4, atol=1e-5)


def test_it_trains_resumes_and_serves(line, size, shaped, tmp_path):
    words = [*line(size), *RUN, "train_architecture=full", f"+recipe={shaped}"]
    samples = launched(*words, f"output_dir={tmp_path}/whole")
    batches = list(islice(CotrainStream(shaped, batch_size=2, has_real_action_as_column=True), 8))
    assert samples == [one for batch in batches for one in digests(batch)]
    assert len({batch["images"].shape[2:] for batch in batches}) == 3
    shutil.copytree(tmp_path / "whole/checkpoint-2", tmp_path / "cut/checkpoint-2")
    assert launched(*words, f"output_dir={tmp_path}/cut") == samples[8:]
    torch.testing.assert_close(
        *(load_file(Path(tmp_path, one, "checkpoint-4/model.safetensors")) for one in ("whole", "cut")), rtol=0, atol=0
    )

    policy = DreamZeroPolicy.from_checkpoint(tmp_path / "whole", "cr5")
    first = policy.infer(observation(1))
    assert policy.outputs["video_pred"].shape[-2:] == (4, 6)
    policy.reset()
    still = observation(1) | {"observation.images.top": observation(1)["observation.images.top"][0]}
    steps = [policy.processor.flat_action(policy.step(still)) for _ in range(25)]
    np.testing.assert_array_equal(steps[:24], policy.processor.flat_action(first))
    assert policy.model.action_head.current_start_frame == 5


def test_the_5b_models_canvas_is_never_enlarged_unasked(line, shaped, size, tmp_path):
    words = [f"+recipe_overrides.video.{side}={value}" for side, value in CANVAS["5B"].items()]
    with pytest.raises(SystemExit, match="must be the model's 32x64"):
        launched(*line("5B"), *RUN, f"+recipe={shaped}", f"output_dir={tmp_path}", *words)
