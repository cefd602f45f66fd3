"""Bad data met while training, in one process."""

import sys

import av
import pyarrow.parquet as pq
import pytest
import torch

from cotrain import CotrainError
from cotrain.samples import window as drafting
from cotrain.video import decode as decoding
from tests.painted import RAW, grid_views, painted_dataset, read_paint
from tests.stream.damage import cut, set_action, table_of, video_of
from tests.stream.recording import batches_of, digests, stream_of


@pytest.fixture
def root(tmp_path):
    return painted_dataset(tmp_path / "arm", lengths=(40, 40, 40, 40), cameras=2)


@pytest.fixture
def data_of(small_data):
    return lambda root, **settings: small_data({"path": root, "embodiment": RAW}, **{"batch_size": 8, **settings})


def joined(batches, key):
    return torch.cat([batch[key] for batch in batches])


@pytest.mark.parametrize(
    ("file_of", "spoil"),
    [(video_of, cut), (video_of, lambda path: path.unlink())],
    ids=["cut video", "missing video"],
)
def test_only_the_bad_samples_are_replaced_and_from_their_own_dataset(root, roots, small_data, caplog, file_of, spoil):
    def data():
        return small_data({"path": root, "embodiment": RAW}, roots[1], batch_size=8)

    before = batches_of(data(), 20)
    spoil(file_of(root, 1))
    after = batches_of(data(), 20)
    was_bad, is_bad = (
        (joined(run, "dataset_index") == 0) & (joined(run, "episode_index") == 1) for run in (before, after)
    )
    assert was_bad.any()
    assert not is_bad.any()
    assert torch.equal(joined(before, "dataset_index"), joined(after, "dataset_index"))
    pairs = zip(*([sample for batch in run for sample in digests(batch)] for run in (before, after)), strict=True)
    assert [old != new for old, new in pairs] == was_bad.tolist()
    (report,) = [message for message in caplog.messages if "skipping" in message]
    assert report.startswith("arm, episode 1:")
    assert str(file_of(root, 1)) in report


def test_episodes_that_set_up_cannot_read_are_never_drawn(root, small_data, caplog):
    for episode in (1, 2):
        cut(table_of(root, episode))
    entry = {"path": root, "embodiment": RAW, "validation_episodes": [2, 3]}
    data = small_data(entry, batch_size=8, on_error={"max_skip_fraction": 0})
    assert set(joined(batches_of(data, 10), "episode_index").tolist()) == {0}
    assert set(joined(list(data.val_dataloader()[0]), "episode_index").tolist()) == {3}
    assert data.stream.passes == {"arm": 2}
    assert "2 episode(s) cannot be read, and give no samples" in caplog.text
    cut(table_of(root, 3))
    with pytest.raises(CotrainError, match="3 of its 4 episodes cannot be read"):
        small_data(entry)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_only_the_windows_that_hold_a_nan_are_lost(root, data_of, caplog, value):
    set_action(root, episode=0, row=20, value=value)
    batches = batches_of(data_of(root, batch_size=64), 12)
    starts = joined(batches, "frame_index")[joined(batches, "episode_index") == 0, 0]
    assert set(starts.tolist()) == set(range(28)) - set(range(9, 21))
    assert joined(batches, "action").isfinite().all()
    assert caplog.text.count("skipping bad samples") == 1


def test_the_largest_double_is_left_out_of_the_statistics(root, small_data, caplog):
    table = pq.read_table(table_of(root, 0))
    actions = [[sys.float_info.max if row == 20 else 1.0] * 4 for row in range(40)]
    pq.write_table(table.drop_columns("action").append_column("action", [actions]), table_of(root, 0))
    (processor,) = small_data(root).state_dict()["processors"].values()
    assert [part["max"][0] for part in processor["statistics"]["action"].values()] == [39.5]
    assert "numbers past 1e+150 of episode(s) 0 are left out" in caplog.text


def is_bad_alone(data, start):
    try:
        data.sample(0, 0, start)
    except CotrainError:
        return True
    return False


def test_whether_a_window_is_bad_does_not_depend_on_the_frame_cache(tmp_path, data_of):
    root = painted_dataset(tmp_path, lengths=(100, 20))
    with av.open(str(video_of(root, 0))) as container:
        packet = [packet for packet in container.demux() if packet.is_keyframe][4]
        first, size = packet.pos, packet.size
    content = bytearray(video_of(root, 0).read_bytes())
    content[first : first + size] = bytes(size)
    video_of(root, 0).write_bytes(content)

    data = data_of(root, num_workers=2)
    batches = batches_of(data, 24)
    starts = joined(batches, "frame_index")[joined(batches, "episode_index") == 0, 0]
    bad = {start for start in range(88) if is_bad_alone(data, start)}
    assert 0 < len(bad) < 44
    assert not bad & set(starts.tolist())
    assert starts.min() < min(bad) < max(bad) < starts.max()
    shared = [sample for batch in batches for sample in digests(batch)]
    assert shared == stream_of(data_of(root, num_workers=0, frame_cache_mb=0), 24)
    assert shared[::-7] == digests(data.sample_at(range(191, -1, -7)))


def test_too_many_bad_episodes_end_the_run_with_a_summary(root, data_of):
    for episode in (1, 2):
        cut(video_of(root, episode))
    with pytest.raises(CotrainError, match=r"arm: 2 episode\(s\) have proved bad.*allows 1") as error:
        batches_of(data_of(root), 40)
    assert all(str(video_of(root, episode)) in str(error.value) for episode in (1, 2))
    batches = batches_of(data_of(root, on_error={"max_skip_fraction": 0.5}), 20)
    assert set(joined(batches, "episode_index").tolist()) == {0, 3}


def test_a_skip_fraction_of_zero_stops_at_the_first_bad_sample_and_no_sooner(root, data_of):
    episodes = joined(batches_of(data_of(root), 4), "episode_index").tolist()
    bad = max(set(episodes), key=episodes.index)
    cut(video_of(root, bad))
    data = data_of(root, batch_size=1, on_error={"max_skip_fraction": 0})
    with pytest.raises(CotrainError, match=f"allows 0.\n  episode {bad}"):
        batches_of(data, 40)
    assert data.position == episodes.index(bad)


def test_bad_numbers_that_are_read_far_ahead_count_only_when_they_are_due(root, data_of):
    set_action(root, episode=0, row=38, value=float("nan"))
    keys = {"batch_size": 1}
    assert stream_of(data_of(root, num_workers=1, **keys), 160) == stream_of(data_of(root, **keys), 160)
    runs = [data_of(root, num_workers=workers, on_error={"max_skip_fraction": 0}, **keys) for workers in (0, 1)]
    for data in runs:
        with pytest.raises(CotrainError, match="NaN"):
            batches_of(data, 160)
    assert runs[0].position == runs[1].position > 0


def test_a_dataset_with_no_good_window_ends_the_run(tmp_path, data_of):
    root = painted_dataset(tmp_path, lengths=(13,))
    set_action(root, episode=0, row=6, value=float("nan"))
    with pytest.raises(CotrainError, match=r"windows in a row were bad.*NaN"):
        batches_of(data_of(root, num_workers=0), 1)


def test_an_unreadable_optional_view_is_black_and_masked(root, small_data, caplog):
    for episode in (1, 2):
        cut(video_of(root, episode, "side"))
    embodiment = RAW | {"views": ["front", {"name": "side", "optional": True}], "layout": "grid"}
    with pytest.raises(CotrainError, match=r"2 episode\(s\) have proved bad"):
        batches_of(small_data({"path": root, "embodiment": embodiment}, batch_size=32), 2)
    caplog.clear()
    video_of(root, 2, "side").unlink()  # one that is absent is not damaged
    data = small_data({"path": root, "embodiment": embodiment}, batch_size=32)
    batches = batches_of(data, 2)
    episodes, (front, side, *_) = joined(batches, "episode_index"), grid_views(joined(batches, "images"))
    assert set(episodes.tolist()) == {0, 1, 2, 3}
    assert read_paint(front)[:, 0, 1].tolist() == episodes.tolist()
    assert joined(batches, "view_mask").tolist() == [[True, episode in (0, 3)] for episode in episodes.tolist()]
    assert side.flatten(1).any(dim=1).tolist() == [episode in (0, 3) for episode in episodes.tolist()]
    assert caplog.text.count("the optional view 'side' is black") == 1


@pytest.mark.parametrize("bug", [ValueError, IndexError, KeyError])
@pytest.mark.parametrize(("module", "name"), [(decoding, "_store"), (drafting, "assemble")])
def test_a_bug_of_ours_is_not_bad_data(root, data_of, monkeypatch, caplog, module, name, bug):
    def broken(*args):
        raise bug("ours")

    data = data_of(root, on_error={"max_skip_fraction": 1})
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(bug, match="ours"):
        batches_of(data, 1)
    assert "skipping" not in caplog.text
