"""Windows that end early, strides of a dataset's own, interpolation, history and goals."""

import numpy as np
import pytest

from cotrain import CotrainError
from cotrain.testing import write_dataset
from tests.open_batch.conftest import one_pass, windows_of
from tests.painted import FAST, RAW, grid_views, painted_dataset, painted_episode, read_paint
from tests.stream.recording import digests


def frames_of(pictures):
    """Each frame's number, which every camera must agree on."""
    front, side = (read_paint(view)[..., 0] for view in grid_views(pictures)[:2])
    assert np.array_equal(front, side)
    return front.tolist()


def span_stop(episode, start):
    return 10 if episode else 40 if start < 40 else 60


@pytest.mark.parametrize("rate", [30, 15, 20])
def test_a_window_may_start_wherever_min_blocks_remain_and_the_rest_is_masked(subtasks, stream_with, rate):
    window, offsets = {"blocks": 4, "min_blocks": 1, "rate": rate}, np.floor(np.arange(25) * 30 / rate + 0.5)
    samples, block = one_pass(stream_with(subtasks, window=window)), int(offsets[6])
    expected = {(0, start) for start in (*range(40 - block), *range(40, 60 - block))}
    assert windows_of(samples) == expected | {(1, start) for start in range(max(1, 10 - block))}
    for sample in samples:
        episode, start = int(sample["episode_index"]), int(sample["frame_index"][0])
        rows, stop = start + offsets, span_stop(episode, start)
        stop = (60, 10)[episode] if rows[18] < stop else stop  # a last block may finish after its span
        assert frames_of(sample["images"]) == np.minimum(rows, stop - 1)[::3].tolist()
        assert sample["frame_mask"].tolist() == (rows < stop)[::3].tolist()
        assert sample["state_mask"][:, 0].tolist() == (rows < stop)[:-1:6].tolist()
        assert sample["action"][:, 0].tolist() == np.where(rows < stop, rows + 0.5, 0)[:-1].tolist()


def test_set_up_names_min_blocks_when_much_is_too_short(subtasks, stream_with, caplog):
    stream_with(subtasks, window={"blocks": 4, "min_blocks": 1})
    stream_with(subtasks, window={"blocks": 4})
    assert "min_blocks" not in caplog.text
    stream_with(subtasks, window={"blocks": 4, "short": "drop"})
    assert "43% of its rows" in caplog.text
    assert "`window.min_blocks: 1`" in caplog.text


def test_a_dataset_has_its_own_frame_stride(subtasks, stream_with):
    stream = stream_with(subtasks | {"frame_stride": 1}, subtasks | {"frame_stride": 6}, subtasks)
    for dataset, stride in enumerate((1, 6, 3)):
        sample = stream.sample(dataset, 0, 5)
        assert frames_of(sample["images"][0]) == list(range(5, 5 + 5 * stride, stride))
        assert sample["action"][0, ::3, 0].tolist() == [5.5 + stride * frame for frame in range(4)]
        assert stream.processor(dataset).steps_per_second == 90 / stride


def test_a_rate_that_does_not_divide_the_fps_warns_or_interpolates(subtasks, stream_with, caplog):
    stream_with(subtasks, window={"rate": 15})
    samples = one_pass(stream_with(subtasks, window={"rate": 24, "interpolate": True, "history": [-1]}))
    assert "do not divide" not in caplog.text
    for sample in (sample for sample in samples if sample["frame_mask"].all()):
        exact = sample["frame_index"][0] + np.arange(13) * 1.25
        np.testing.assert_allclose(sample["action"][:, 0], exact[:-1] + 0.5)
        np.testing.assert_allclose(sample["state"][:, 0], exact[:-1:6])
        assert sample["history_state"][0, 0] == max(exact[0] - 1.25, 0)
        assert frames_of(sample["images"]) == np.floor(exact + 0.5)[::3].tolist()
    stream_with(subtasks, window={"rate": 24})
    assert "24 steps a second do not divide its 30 fps" in caplog.text


def test_an_angle_that_wraps_is_not_interpolated_through_half_a_turn(tmp_path, stream_with):
    episode, is_odd = painted_episode(0, 30), np.arange(30)[:, None] % 2
    ends = np.array([[3.1, 0.1, 179, 1, -5], [-3.1, 6.2, -179, 359, 5]])  # the last is no angle
    angles = np.arange(30) / 50
    quaternions = np.stack([np.cos(angles), np.sin(angles), 0 * angles, 0 * angles], axis=1)
    quaternions[8:] *= -1
    episode.columns.update(angles=np.where(is_odd, *ends), turn=quaternions)
    parts = [{"name": "angles", "column": "angles"}, {"name": "turn", "column": "turn", "rotation": "quaternion"}]
    entry = {"path": write_dataset(tmp_path, [episode], fps=30, encoding=FAST), "embodiment": RAW | {"action": parts}}
    action = stream_with(entry, window={"rate": 20, "interpolate": True}, max_action_dim=9).sample()["action"][0]
    np.testing.assert_allclose(action[1], [*ends[1, :4], 0, np.cos(0.03), np.sin(0.03), 0, 0], atol=1e-4)
    np.testing.assert_allclose(action[5, 5:], quaternions[8], atol=1e-6)  # between rows 7 and 8


@pytest.mark.parametrize(("rate", "workers"), [(30, 1), (15, 0), (20, 0)])
def test_history_is_masked_before_the_episode_and_the_goal_ends_the_span(subtasks, stream_with, rate, workers):
    window = {"history": [-8, -2], "goal": "last", "rate": rate}
    with stream_with(subtasks, window=window, num_workers=workers, batch_size=2) as stream:
        samples = one_pass(stream)
        assert next(stream)["images"].is_contiguous()
    for sample in samples:
        episode, start = int(sample["episode_index"]), int(sample["frame_index"][0])
        rows = start + np.array([-8, -2]) * 30 // rate
        real = rows >= 0
        assert sample["history_mask"].tolist() == real.tolist()
        assert frames_of(sample["history_images"][real]) == rows[real].tolist()
        assert not sample["history_images"][~real].any()
        assert sample["history_state"][:, :2].tolist() == [[row, episode] if row >= 0 else [0, 0] for row in rows]
        assert sample["history_action"][:, 0].tolist() == np.where(real, rows + 0.5, 0).tolist()
        assert frames_of(sample["goal_image"]) == span_stop(episode, start) - 1
        assert frames_of(sample["images"]) == sample["frame_index"].tolist()
    assert {tuple(sample["history_mask"]) for sample in samples} == {(False, False), (False, True), (True, True)}


def test_a_sampled_goal_lies_in_its_range_and_its_span(subtasks, stream_with):
    stream = stream_with(subtasks, window={"goal": [4, 7], "rate": 15, "blocks": 1})
    distances = set()
    for sample in one_pass(stream):
        episode, start, goal = (
            int(sample["episode_index"]),
            int(sample["frame_index"][0]),
            frames_of(sample["goal_image"]),
        )
        assert goal in [min(start + 2 * steps, span_stop(episode, start) - 1) for steps in range(4, 8)]
        assert frames_of(stream.sample_at(sample["position"])["goal_image"]) == [goal]
        distances.add(goal - start)
    assert distances >= {8, 10, 12, 14}
    assert frames_of(stream.sample(0, 0, 3)["goal_image"]) == [17]


def test_history_and_goal_share_the_windows_look_and_change_nothing_else(subtasks, stream_with):
    video = {"augment": True, "crop": 0.8, "exterior_dropout": 0.5}
    plain = stream_with(subtasks, video=video, batch_size=8)
    more = stream_with(subtasks, video=video, batch_size=8, window={"history": [-3], "goal": 6})
    before, after = next(plain), next(more)
    assert after.keys() - before.keys() == {f"history_{key}" for key in ("images", "state", "action", "mask")} | {
        "goal_image"
    }
    assert digests({key: after[key] for key in before}) == digests(before)
    assert after["goal_image"].equal(after["images"][:, 2])


def test_history_and_goal_are_decoded_with_their_window(tmp_path, stream_with, monkeypatch):
    from cotrain.video.decode import Video

    root, reads, read = painted_dataset(tmp_path, [160]), [], Video.read
    streams = [
        stream_with(root, window=window, frame_cache_mb=0) for window in ({}, {"history": [-4], "goal": [1, 50]})
    ]
    monkeypatch.setattr(Video, "read", lambda *arguments: reads.append(1) or read(*arguments))
    for stream in streams:
        reads.clear()
        one_pass(stream)
        assert len(reads) == 160


@pytest.mark.parametrize(
    ("window", "message"),
    [({"min_blocks": 3}, "at most blocks"), ({"history": [2]}, "less than 0"), ({"goal": [9, 2]}, r"write \[2, 9\]")],
)
def test_impossible_windows_are_refused(subtasks, stream_with, window, message):
    with pytest.raises(CotrainError, match=message):
        stream_with(subtasks, window=window)
