"""Which frame a row shows: clocks, videos of the wrong length, and files that episodes share."""

import av
import numpy as np
import pytest

from cotrain import CotrainError
from tests.painted import painted_dataset
from tests.reading.editing import (
    FRONT,
    V3_EPISODES,
    edit_info,
    edit_table,
    edit_tables,
    encode,
    pictures,
    shared_video_path,
    video_path,
)
from tests.reading.expecting import assert_episodes, assert_window, painted_in, warnings_with

ROWS = np.arange(20)
JITTER = np.random.default_rng(0).uniform(-0.45, 0.45, 20)
CLOCKS = {
    "starts at 1/fps": (ROWS + 1) / 15,
    "drifts by seconds": ROWS / 15 + (ROWS / 10) ** 2,
    "jitters": (ROWS + 2 * JITTER) / 15,
    "has lost its precision": (1.7e9 + ROWS / 15).astype(np.float32),
    "is absent": None,
}
VIDEO_CLOCKS = {
    "jitters": (ROWS + 0.5 + JITTER) * 6000,
    "stalls": (ROWS + 30 * (ROWS > 9)) * 6000,
    "stalls so that the mean step is whole": (ROWS + 20 * (ROWS > 1)) * 6000,
    "drops a frame": (ROWS + (ROWS > 4)) * 6000,
    "was stamped at twice the rate": ROWS * 3000,
}


def place_episodes(root, starts, stops, files=(0, 0, 0), camera=FRONT):
    fields = {"from_timestamp": starts, "to_timestamp": stops, "file_index": list(files)}
    edit_table(root / V3_EPISODES, {f"videos/{camera}/{name}": values for name, values in fields.items()})


def all_pictures(counts=(20, 20, 20)):
    return [picture for episode, count in enumerate(counts) for picture in pictures(episode, count)]


@pytest.mark.parametrize("clock", CLOCKS)
def test_row_k_shows_frame_k_whatever_the_tables_clock(v2, load, clock):
    edit_tables(v2, {"timestamp": CLOCKS[clock]})
    assert_episodes(load(v2))


@pytest.mark.parametrize("b_frames", ["0", "3"])
@pytest.mark.parametrize("clock", VIDEO_CLOCKS)
def test_row_k_shows_frame_k_whatever_the_videos_clock(v2, load, clock, b_frames):
    encode(video_path(v2, 1), pictures(1, 20), ticks=VIDEO_CLOCKS[clock], options={"bf": b_frames})
    data = load(v2)
    for start in range(20):
        assert_window(data, 1, start)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("declared", [30, 29.97])
def test_ntsc_rate(tmp_path, load, version, declared):
    root = painted_dataset(tmp_path, (250, 250, 250), version=version, fps=30_000 / 1001)
    edit_info(root, fps=declared)
    assert_episodes(load(root), [0, 2], length=250)


def test_a_faster_video_is_matched_by_timestamp_and_reported_once(v2, load, caplog):
    for episode in (0, 1):
        encode(video_path(v2, episode), pictures(episode, 40), rate=30)
    assert_episodes(load(v2), frame_of=lambda row: 2 * row)
    assert len(warnings_with(caplog, "matched by timestamp")) == 1


def test_a_slower_video_is_matched_by_timestamp(v2, load):
    encode(video_path(v2, 1), pictures(1, 7), rate=5)
    assert_episodes(load(v2), [1], frame_of=lambda row: round(row / 3))


def test_a_faster_shared_video_is_matched_by_timestamp(v3, load):
    encode(shared_video_path(v3), all_pictures((40, 40, 40)), rate=30)
    assert_episodes(load(v3), [0, 1, 2], frame_of=lambda row: 2 * row)


def test_extra_frames_are_ignored_and_reported_once(v2, load, caplog):
    for episode in (0, 1):
        encode(video_path(v2, episode), pictures(episode, 23))
    assert_episodes(load(v2))
    assert len(warnings_with(caplog, "extra frames")) == 1


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_missing_last_frame_repeats_the_one_before_and_is_reported_once(v2, v3, load, caplog, is_shared):
    for episode in range(3):
        encode(video_path(v2, episode), pictures(episode, 19))
    encode(shared_video_path(v3), all_pictures((19, 19, 19)))
    place_episodes(v3, np.arange(3) * 19 / 15, np.arange(1, 4) * 19 / 15)
    data = load(v3 if is_shared else v2)
    for episode in range(3):
        batch = data.sample(0, episode, 7)
        assert painted_in(batch)[0].tolist() == [[frame, episode, 0] for frame in (7, 10, 13, 16, 18)]
        assert batch["frame_mask"][0].tolist() == [True] * 4 + [False]
        assert batch["action_mask"][0, :, 0].all()
    assert len(warnings_with(caplog, "one frame short")) == 1


def test_a_much_shorter_video_is_a_fault(v2, load):
    encode(video_path(v2, 1), pictures(1, 15))
    with pytest.raises(CotrainError, match=r"episode_000001\.mp4: it holds 15 frames for an episode of 20 rows"):
        load(v2).sample(0, 1, 7)


def test_set_up_does_not_open_every_video(v2, load, monkeypatch):
    opened, real_open = [], av.open
    monkeypatch.setattr(av, "open", lambda *given, **options: opened.append(given) or real_open(*given, **options))
    load(v2)
    assert len(opened) == 1


@pytest.mark.parametrize("last", [20, 19], ids=["to is n/fps", "to is (n-1)/fps"])
@pytest.mark.parametrize("error", [0, -0.4, 0.4])
def test_an_episode_starts_at_the_nearest_frame(v3, load, caplog, last, error):
    starts = np.array([0, 20 + error, 40 + error])
    place_episodes(v3, (starts / 15).astype(np.float32), ((starts + last) / 15).astype(np.float32))
    assert_episodes(load(v3), [0, 1, 2])
    assert not caplog.records


@pytest.mark.parametrize("origin", [0, 30], ids=["from the first frame", "in the stream's own time"])
def test_a_shared_video_that_starts_above_zero(v3, load, origin):
    encode(shared_video_path(v3), all_pictures(), first=30)
    starts = (origin + np.arange(3) * 20) / 15
    place_episodes(v3, starts, starts + 20 / 15)
    assert_episodes(load(v3), [0, 1, 2])


def test_cameras_change_file_on_their_own(tmp_path, load):
    root, side = painted_dataset(tmp_path, (20, 20, 20), cameras=2, version="v3.0"), "observation.images.side"
    encode(shared_video_path(root, 0), pictures(0, 23) + pictures(1, 20))
    encode(shared_video_path(root, 1), pictures(2, 20))
    place_episodes(root, np.array([0, 23, 0]) / 15, np.array([23, 43, 20]) / 15, (0, 0, 1))
    encode(shared_video_path(root, 0, side), pictures(0, 20, 1))
    encode(shared_video_path(root, 4, side), pictures(9, 5, 1) + pictures(2, 20, 1) + pictures(1, 20, 1))
    place_episodes(root, np.array([0, 25, 5]) / 15, np.array([20, 45, 25]) / 15, (0, 4, 4), side)
    assert_episodes(load(root), [0, 1, 2])


def test_a_short_episode_never_borrows_from_one_that_is_no_longer_listed(v3, load):
    encode(shared_video_path(v3), pictures(0, 20) + pictures(1, 19) + pictures(9, 20) + pictures(2, 20))
    place_episodes(v3, np.array([0, 20, 59]) / 15, np.array([20, 39, 79]) / 15)
    assert painted_in(load(v3).sample(0, 1, 7))[0, -1].tolist() == [18, 1, 0]


def test_two_episodes_that_claim_one_start_are_faults(v3, load):
    place_episodes(v3, np.array([0, 20, 20]) / 15, np.array([20, 40, 40]) / 15)
    with pytest.raises(CotrainError, match="from_timestamp"):
        load(v3).sample(0, 2, 0)
