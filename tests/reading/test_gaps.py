"""Dropped frames and rows, variable rates, and shared videos that do not add up."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from cotrain import CotrainError
from cotrain.storage.local import local_file
from cotrain.tools.check.run import check
from cotrain.video.decode import Video
from cotrain.video.frames import EpisodeRows, Track
from tests.painted import read_paint
from tests.pixels import to_rgb
from tests.reading.editing import (
    V3_TABLE,
    edit_table,
    edit_tables,
    encode,
    pictures,
    read_lines,
    remux,
    shared_video_path,
    table_path,
    video_path,
    write_lines,
)
from tests.reading.expecting import assert_episodes, painted_in, warnings_with
from tests.reading.test_clocks import all_pictures, place_episodes

B_FRAMES = {"x264-params": "bframes=3:b-adapt=0"}


def shown(path, length, timestamps=None):
    """Each row's frame and whether it is real, which must be the same in every window."""
    track = Track(
        Video(local_file(path), None, None if timestamps is None else lambda _: timestamps), EpisodeRows(length, 15, 0)
    )
    whole = track.read(np.arange(length))
    frames = read_paint(to_rgb(whole.clip))[:, 0]
    for start in range(length):
        window = track.read(rows := np.arange(start, length, 3)[:3])
        assert read_paint(to_rgb(window.clip))[:, 0].tolist() == frames[rows].tolist()
        assert window.real.tolist() == whole.real[rows].tolist()
    return frames.tolist(), whole.real.tolist()


def findings(data, code):
    return [finding for finding in check(data.recipe, deep=False, workers=1).findings if finding.code == code]


@pytest.mark.parametrize("options", [{"bf": "0"}, B_FRAMES], ids=["in order", "B-frames"])
@pytest.mark.parametrize("ending", ["mp4", "mkv", "avi"])
@pytest.mark.parametrize("dropped", [[10], [5, 6, 7, 15]], ids=["one", "several"])
def test_the_frame_before_stands_in_for_a_dropped_one(tmp_path, dropped, ending, options):
    kept = np.setdiff1d(np.arange(24), dropped)
    encode(path := tmp_path / f"a.{ending}", [pictures(1, 24)[at] for at in kept], slots=kept, options=options)
    frames, real = shown(path, 24)
    assert frames == [kept[kept <= row].max() for row in range(24)]
    assert real == [row not in dropped for row in range(24)]


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("dropped", [1, 10, 19])
def test_a_dropped_frame_is_masked_and_reported(v2, v3, load, caplog, is_shared, dropped):
    kept = np.delete(np.arange(60), 20 + dropped) if is_shared else np.delete(np.arange(20), dropped)
    frames = all_pictures() if is_shared else pictures(1, 20)
    encode(shared_video_path(v3) if is_shared else video_path(v2, 1), [frames[at] for at in kept], slots=kept)
    data = load(v3 if is_shared else v2)
    for start in (1, 7):
        batch, rows = data.sample(0, 1, start), range(start, start + 13, 3)
        assert painted_in(batch)[0].tolist() == [[row - (row == dropped), 1, 0] for row in rows]
        assert batch["frame_mask"][0].tolist() == [row != dropped for row in rows]
    assert_episodes(data, [0, 2])
    assert len(warnings_with(caplog, "stands in")) == 1


def test_an_episode_that_lost_its_first_frame_shows_none_of_its_neighbours(v3, load):
    kept = np.delete(np.arange(60), 20)
    encode(shared_video_path(v3), [all_pictures()[at] for at in kept], slots=kept)
    batch = load(v3).sample(0, 1, 0)
    assert painted_in(batch)[0].tolist() == [[frame, 1, 0] for frame in (1, 3, 6, 9, 12)]
    assert batch["frame_mask"][0].tolist() == [False] + [True] * 4


@pytest.mark.parametrize("options", [{"bf": "0"}, B_FRAMES], ids=["in order", "B-frames"])
@pytest.mark.parametrize("ending", ["mp4", "mkv"])
@pytest.mark.parametrize("dropped", [1, 3])
def test_a_video_that_starts_late_by_just_what_it_lacks(tmp_path, dropped, ending, options):
    encode(path := tmp_path / f"a.{ending}", pictures(1, 24)[dropped:], first=dropped, options=options)
    assert shown(path, 24) == ([max(row, dropped) for row in range(24)], [row >= dropped for row in range(24)])


@pytest.mark.parametrize("cause", ["the table's clock", "B-frames"])
def test_a_late_start_with_another_cause_is_no_dropped_frame(tmp_path, cause):
    delayed = {"options": {"x264-params": "bframes=1:b-adapt=0"}, "muxer": {"use_editlist": "0"}}
    encode(path := tmp_path / "a.mp4", pictures(1, 23), **(delayed if cause == "B-frames" else {"first": 1}))
    timestamps = (np.arange(24) + (cause != "B-frames")) / 15
    assert shown(path, 24, timestamps) == ([*range(23), 22], [True] * 23 + [False])


def test_a_shared_video_that_lost_its_first_frame(v3, load):
    encode(shared_video_path(v3), all_pictures()[1:], first=1)
    assert_episodes(data := load(v3), [1, 2])
    batch = data.sample(0, 0, 0)
    assert painted_in(batch)[0, :, 0].tolist() == [1, 3, 6, 9, 12]
    assert batch["frame_mask"][0].tolist() == [False] + [True] * 4


@pytest.mark.parametrize("removed", [[9], [4, 5, 6, 12], [0, 1, 2], range(3, 13)], ids=str)
def test_the_frames_of_removed_rows_are_passed_over(v2, load, removed):
    kept = np.setdiff1d(np.arange(20 + len(removed)), removed)
    encode(video_path(v2, 1), pictures(1, 20 + len(removed)))
    edit_table(table_path(v2, 1), {"timestamp": (kept / 15).astype(np.float32)})
    assert_episodes(load(v2), [1], frame_of=lambda row: kept[row])


@pytest.mark.parametrize("clock", [None, np.arange(20) / 15, np.arange(20) ** 1.1 / 15], ids=["none", "new", "drifts"])
def test_removed_rows_that_only_the_frame_index_shows(v2, load, clock):
    kept = np.delete(np.arange(23), [4, 5, 12])
    encode(video_path(v2, 1), pictures(1, 23))
    edit_tables(v2, {"timestamp": clock})
    edit_table(table_path(v2, 1), {"frame_index": kept})
    assert_episodes(data := load(v2), [1], frame_of=lambda row: kept[row])
    assert_episodes(data, [0])


def test_rows_removed_from_an_episode_of_a_shared_video(v3, load):
    kept = np.delete(np.arange(23), [4, 5, 12])
    encode(shared_video_path(v3), all_pictures((20, 23, 20)))
    place_episodes(v3, np.array([0, 20, 43]) / 15, np.array([20, 43, 63]) / 15)
    edit_table(v3 / V3_TABLE, {"timestamp": np.concatenate([np.arange(20), kept, np.arange(20)]) / 15})
    assert_episodes(data := load(v3), [1], frame_of=lambda row: kept[row])
    assert_episodes(data, [0, 2])


def test_rows_removed_from_a_table_keep_their_own_frames(v2, load):
    kept = np.delete(np.arange(20), [4, 5])
    pq.write_table(pq.read_table(table_path(v2, 1)).take(kept), table_path(v2, 1))
    listed = read_lines(v2 / "meta/episodes.jsonl")
    write_lines(v2 / "meta/episodes.jsonl", [listed[0], listed[1] | {"length": 18}, listed[2]])
    batch = load(v2).sample(0, 1, 0)
    assert painted_in(batch)[0, :, 0].tolist() == [0, 3, 8, 11, 14]
    assert batch["state"][0, :, 0].tolist() == [0, 8]


def test_gaps_on_both_sides(tmp_path):
    frames, rows = np.delete(np.arange(24), [7]), np.delete(np.arange(24), [15])
    encode(path := tmp_path / "a.mp4", [pictures(1, 24)[at] for at in frames], slots=frames)
    assert shown(path, 23, rows / 15) == ([row - (row == 7) for row in rows], [row != 7 for row in rows])


@pytest.mark.parametrize("ending", ["mp4", "mkv"])
def test_a_variable_rate_whose_mean_step_is_whole(tmp_path, ending):
    """Its header looks like a steady file's."""
    ticks = np.cumsum([0, *[6000] * 8, *[3000, 9000] * 4, *[6000] * 7])
    encode(path := tmp_path / f"a.{ending}", pictures(1, 24), ticks=ticks, options={"bf": "0"})
    assert shown(path, 24) == (list(range(24)), [True] * 24)


def test_a_faster_video_of_variable_rate_shows_the_nearest_frame(tmp_path):
    ticks = np.cumsum([0, *np.random.default_rng(0).integers(1500, 4500, 59)])
    encode(path := tmp_path / "a.mp4", pictures(1, 60), ticks=ticks, options=B_FRAMES)
    length = ticks[-1] // 6000 + 1
    assert shown(path, length)[0] == [np.abs(ticks - 6000 * row).argmin() for row in range(length)]


@pytest.mark.parametrize("ending", ["mp4", "mkv"])
def test_frames_before_the_first_keyframe_count_only_if_they_have_rows(tmp_path, ending):
    encode(whole := tmp_path / "whole.mp4", pictures(1, 28), options={"bf": "0", "sc_threshold": "0"})
    remux(whole, path := tmp_path / f"cut.{ending}", lambda number, packet: packet if number >= 5 else None)
    assert shown(path, 20)[0] == list(range(8, 28))
    track = Track(Video(local_file(path)), EpisodeRows(23, 15, 0))
    assert read_paint(to_rgb(track.read(np.array([3, 22])).clip))[:, 0].tolist() == [8, 27]
    with pytest.raises(CotrainError, match="does not start with a keyframe"):
        track.read(np.array([2]))


@pytest.mark.parametrize("first_length", [19, 21, 24])
def test_a_shared_video_with_a_wrong_total_is_bad_data_unless_it_is_trusted(v3, load, small_data, caplog, first_length):
    encode(shared_video_path(v3), all_pictures((first_length, 20, 20)))
    with pytest.raises(CotrainError, match=r"file-000\.mp4.*trust_video_times"):
        load(v3).sample(0, 1, 0)
    data = small_data({"path": v3, "trust_video_times": True})
    data.sample(0, 1, 0)
    assert "file-000.mp4" in warnings_with(caplog, "do not add up")[0]
    (finding,) = findings(data, "video_total")
    assert "file-000.mp4" in finding.message and {1, 2} <= set(finding.episodes)


def test_a_shared_video_that_falls_well_short_serves_only_its_first_episode(v3, load):
    encode(shared_video_path(v3), all_pictures((20, 17, 20)))
    data = load(v3)
    assert_episodes(data, [0])
    with pytest.raises(CotrainError, match=r"file-000\.mp4: it is 3 frame.s. short of the episodes that share it"):
        data.sample(0, 2, 0)
    assert [number for finding in findings(data, "bad_video") for number in finding.episodes] == [1, 2]


def test_corrected_start_times_mend_a_wrong_total(v3, load):
    encode(shared_video_path(v3), all_pictures((24, 20, 20)))
    place_episodes(v3, np.array([0, 24, 44]) / 15, np.array([24, 44, 64]) / 15)
    assert_episodes(data := load(v3), [0, 1, 2])
    assert not findings(data, "video_total")


def test_a_shared_video_with_every_frame_and_another_clock(v3, load, caplog):
    encode(shared_video_path(v3), all_pictures(), slots=np.arange(60) + 7 * (np.arange(60) > 9))
    assert_episodes(load(v3), [0, 1, 2])
    assert not caplog.records
