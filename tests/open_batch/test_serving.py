"""Serving equals training for history, goals, actions and a user's transforms."""

import numpy as np
import pytest
import torch

from cotrain import CotrainCollator, CotrainError, Processor, register_transform
from cotrain.video.frames import Track
from tests.open_batch.test_extras import RELATIVE
from tests.pixels import to_rgb
from tests.stream.recording import digests


@register_transform("test_noise")
def noise(sample, rng, scale=1.0):
    shift = np.float32(0 if rng is None else rng.normal(0, scale))
    return sample | {"state": sample["state"] + shift, "debug": {"shift": shift, "views": [{"sizes": [1, 2]}]}}


@register_transform("test_halve")
class Halve:
    def __init__(self, suffix):
        self.suffix = suffix

    def __call__(self, sample, rng):
        return sample | {"images": sample["images"][:, ::2, ::2], "text": sample["text"] + self.suffix}


@register_transform("test_forgetful")
def forgetful(sample, rng):
    sample["state"] = 0


TRANSFORMS = [{"transform": "test_noise", "scale": 0.1}, {"transform": "test_halve", "suffix": " now"}]


def observed(stream, rows):
    """Episode 0 as a robot would report it at these rows."""
    dataset, rows = stream.mixture.datasets[0], np.array(rows)
    tracks: dict[str, Track] = {camera: dataset.reader.track(0, camera) for camera in dataset.robot.cameras}
    numbers = dataset.reader.numbers(0, ["observation.state", "action"], 0, 60)
    pictures = {camera: to_rgb(track.read(np.atleast_1d(rows)).clip) for camera, track in tracks.items()}
    return {key: value if rows.ndim else value[0] for key, value in pictures.items()} | {
        name: values[rows] for name, values in numbers.items()
    }


@pytest.mark.parametrize("start", [0, 3, 9])
def test_serving_equals_training(subtasks, stream_with, tmp_path, start):
    entry = subtasks | {"embodiment": RELATIVE | {"normalize": "q99"}}
    stream = stream_with(
        entry, window={"history": [-6, -3], "goal": "last"}, transforms=TRANSFORMS, video={"crop": 0.9}
    )
    stream.processor().save(tmp_path)
    observation = observed(stream, range(start, start + 13, 3)) | {
        "observation.state": observed(stream, [start, start + 6])["observation.state"],
        "action": observed(stream, range(start, start + 12))["action"],
        "prompt": "reach",
        "history": [observed(stream, row) if row >= 0 else None for row in (start - 6, start - 3)],
        "goal": observed(stream, 39),
    }
    served, trained = Processor.load(tmp_path).encode(observation), stream.sample(0, 0, start)
    assert trained.keys() - served.keys() == {"position", "dataset_index", "episode_index", "frame_index"}
    torch.testing.assert_close(served, {key: trained[key] for key in served}, rtol=0, atol=0)
    assert served["images"].shape == (1, 5, 24, 32, 3)


def test_a_missing_history_or_goal_is_an_error(subtasks, stream_with):
    stream = stream_with(subtasks, window={"history": [-1], "goal": 5})
    now, processor = observed(stream, 4), stream.processor()
    for more, message in [
        ({"goal": now}, "`history` must be a list of 1"),
        ({"history": [None]}, "needs `goal`"),
        (
            {"goal": now, "history": [{key: now[key] for key in now if key != "action"}]},
            r"history\[0\].*Add the action",
        ),
    ]:
        with pytest.raises(CotrainError, match=message):
            processor.encode(now | more)


def test_encode_normalises_an_action_that_decode_gives_back(subtasks, stream_with):
    stream = stream_with(subtasks | {"embodiment": RELATIVE | {"normalize": "mean_std"}})
    processor, now, actions = stream.processor(), observed(stream, 4), observed(stream, range(4, 16))["action"]
    for steps in (1, 4):
        action = processor.encode(now | {"action": actions[:steps]})["action"]
        assert action.equal(stream.sample(0, 0, 4)["action"][:, :steps])
        np.testing.assert_allclose(processor.decode(action, now)["action"][0], actions[:steps], atol=1e-5)
    assert "action" not in processor.encode(now | {"action": None})
    with pytest.raises(CotrainError, match="needs the state at the start of each"):
        processor.encode(now | {"action": actions})


def test_prompt_is_an_instruction_and_other_text_gets_a_warning(subtasks, stream_with, caplog):
    stream = stream_with(subtasks)
    processor, now = stream.processor(), observed(stream, 0)
    expected = stream.sample()["text"]
    assert processor.encode(now | {"prompt": "reach", "session": "a1"})["text"].equal(expected)
    assert not processor.encode(now)["text"].equal(expected)
    assert "default one is used" not in caplog.text
    processor.encode(now | {"language": np.array(["reach"])})
    assert "there is text under 'language'" in caplog.text


def test_transforms_draw_by_position_add_dotted_keys_and_resume_exactly(subtasks, stream_with):
    def make(**more):
        return stream_with(subtasks, **{"transforms": TRANSFORMS, "batch_size": 3} | more)

    stream, resumed = make(), make(num_workers=1)
    first, plain = next(stream), next(make(transforms=[]))
    torch.testing.assert_close(first["state"], plain["state"] + first["debug.shift"][:, None, None])
    assert len(set(first["debug.shift"].tolist())) == 3
    assert first["debug.views.0.sizes"].tolist() == [[1, 2]] * 3
    assert first["images"].equal(plain["images"][:, :, ::2, ::2])
    with resumed:
        resumed.load_state_dict(stream.state_dict())
        assert digests(next(resumed)) == digests(next(stream)) == digests(stream.sample_at([3, 4, 5]))
    with pytest.raises(CotrainError, match="transforms"):
        make(transforms=TRANSFORMS[:1]).load_state_dict(stream.state_dict())


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ("test_nois", "did you mean 'test_noise'"),
        ({"transform": "test_noise", "scal": 1}, "unexpected keyword argument 'scal'"),
        ("test_forgetful", "returned NoneType"),
    ],
)
def test_a_wrong_transform_is_named(subtasks, stream_with, transform, message):
    with pytest.raises(CotrainError, match=message):
        next(stream_with(subtasks, transforms=[transform]))


def test_two_values_with_one_dotted_key_are_refused(tokenizer):
    with pytest.raises(CotrainError, match=r"both be called 'a\.b'"):
        CotrainCollator(tokenizer)([{"text": "x", "a.b": 1, "a": {"b": 2}}])
