"""Annotations that hold their own episode and frame, beside pictures that do too."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cotrain import CotrainError, CotrainStream
from tests.formats.clip_files import clip_bytes, write_files
from tests.formats.hdf5_files import read_film
from tests.formats.test_every_format import LENGTH, WITH_NUMBERS, entries  # noqa: F401
from tests.painted import RAW, painted_dataset, read_paint
from tests.reading.expecting import prompt_of

LABELLED = {
    "name": "labelled",
    "action": [{"name": "label", "column": "label"}],
    "normalize": "none",
    "layout": "single",
    "views": {"first": 1},
}


def labels(episode, count):
    return np.stack([np.arange(count), np.full(count, episode)], axis=1).astype(np.float32)


def write_table(path, lengths, key="episode_index", names=None, shuffle=False, **more):
    rows = [
        {key: names[episode] if names else episode, "frame_index": row, "label": [float(row), episode], **more}
        for episode, length in enumerate(lengths)
        for row in range(length)
    ]
    if shuffle:
        np.random.default_rng(0).shuffle(rows)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=10)
    return str(path)


def write_arrays(folder, lengths, suffix="npy"):
    folder.mkdir()
    for episode, length in enumerate(lengths):
        values = labels(episode, length)
        np.save(folder / f"{episode}.npy", values) if suffix == "npy" else np.savez(folder / f"{episode}", label=values)
    return {"column": "label", "files": f"{folder}/{{episode}}.{suffix}"}


def assert_aligned(batch, read=read_paint):
    """Returns the frames that the batch shows."""
    shown, is_real = read(batch["images"].numpy())[:, :-1, :2], batch["frame_mask"][:, :-1].numpy()
    assert np.array_equal(batch["action_mask"][:, ::3, 0], is_real)
    assert np.array_equal(batch["action"][:, ::3, :2].numpy()[is_real], shown[is_real])
    return shown[is_real][:, 0].tolist()


@pytest.mark.parametrize("name", [*WITH_NUMBERS, "clips"])
@pytest.mark.parametrize("form", ["parquet", "shuffled", "npy", "npz"])
def test_they_are_aligned_in_every_format_under_a_rate_and_at_the_ends(entries, small_recipe, tmp_path, name, form):  # noqa: F811
    is_array = form.startswith("np")
    item = write_arrays(tmp_path / "labels", [LENGTH] * 2, form) if is_array else None
    item = item or write_table(tmp_path / "labels.parquet", [LENGTH] * 2, shuffle=form == "shuffled")
    for rate in (15, 5, 10):
        entry = entries[name] | {"embodiment": LABELLED, "annotations": [item], "rate": rate}
        stream = CotrainStream(small_recipe(entry, video={"height": 32, "width": 32}))
        for episode, start in [(0, 0), (1, 5), (1, LENGTH - 1)]:
            assert assert_aligned(stream.sample(0, episode, start), read_film)[0] == start


@pytest.mark.parametrize("cache_gb", ["8", "0"])
def test_segments_of_videos_at_mixed_rates_take_their_own_frames(tmp_path, small_recipe, monkeypatch, cache_gb):
    monkeypatch.setenv("COTRAIN_NUMBER_CACHE_GB", cache_gb)
    rows = [
        {"video": f"{name}.mp4", "start": start, "end": start + 2, "caption": "wave"}
        for name in "ab"
        for start in (0, 1)
    ]
    root = write_files(
        tmp_path / "clips", {"a.mp4": clip_bytes(0, 30, 10), "b.mp4": clip_bytes(1, 75, 25), "list.jsonl": rows}
    )
    np.save(tmp_path / "a.npy", labels(0, 30))
    np.save(tmp_path / "b.npy", labels(1, 75))
    entry = {
        "path": root,
        "embodiment": LABELLED,
        "annotations": [{"column": "label", "files": f"{tmp_path}/{{stem}}.npy"}],
    }
    stream = CotrainStream(small_recipe(entry, window={"rate": 10}, batch_size=40))
    assert max(assert_aligned(next(stream))) > 60
    assert assert_aligned(stream.sample(0, 3, 0)) == [25, 33, 40, 48]


def test_names_bucket_text_extras_and_missing_rows(tmp_path, small_recipe, s3):
    root = write_files(tmp_path / "clips", {"a.mp4": 0, "b.mp4": 1, "c.mp4": 2})
    (folder := tmp_path / "labels").mkdir()
    write_table(folder / "clips.parquet", [20, 8], "episode", ["a.mp4", "b.mp4"], instruction="wave", score=0.5)
    entry = {"path": root, "embodiment": LABELLED | {"prompt": "{instruction}", "normalize": "min_max"}}
    stream = CotrainStream(small_recipe(entry | {"annotations": [s3.upload(folder)]}, extras=["score"]))
    batch = stream.sample(0, "b.mp4", 3)
    assert batch["action_mask"][0, :, 0].tolist() == batch["extras_mask.score"][0].tolist() == [True] * 5 + [False] * 7
    assert batch["action"][0, :, 0].tolist() == pytest.approx([2 * row / 19 - 1 for row in range(3, 8)] + [0] * 7)
    assert not stream.sample(0, "c.mp4", 0)["has_real_action"]
    assert prompt_of(stream, 0, 0) == "wave"


def test_lapa_actions_for_a_folder_of_clips(tmp_path, small_recipe):
    root = write_files(tmp_path / "clips", {"a.mp4": 0, "a.txt": "wave"})
    codes = labels(0, 20) / 20
    codes[4] = np.nan
    np.save(tmp_path / "a.npy", codes)
    annotations = [{"column": "lapa_action", "files": f"{tmp_path}/{{stem}}.npy"}]
    entry = {"path": root, "embodiment": "mecka_hands", "instance": "lapa", "annotations": annotations}
    batch = CotrainStream(small_recipe(entry)).sample(0, 0, 2)
    assert batch["is_lapa_instance"]
    assert np.array_equal(batch["action"][0, :, :2], np.nan_to_num(codes[2:14]))
    assert batch["action_mask"][0, :, 0].tolist() == [True, True, False] + [True] * 9


def test_lerobots_scores_are_found(shared, small_recipe):
    entry = {
        "path": shared / "datasets/scored_v3_depth",
        "where_rows": {"quality": {"min": 0.7}, "progress": {"max": 0.5}},
    }
    batch = next(CotrainStream(small_recipe(entry, extras=["progress"], batch_size=60)))
    starts = batch["frame_index"][:, 0]
    assert set(batch["episode_index"].tolist()) == {0, 2}
    assert set(starts.tolist()) == set(range(30))
    assert batch["extras.progress"][:, 0].tolist() == pytest.approx((starts / 59).tolist())


def test_an_edit_is_noticed_on_resume_and_a_move_is_not(tmp_path, small_recipe):
    root = painted_dataset(tmp_path / "data", [20])

    def stream(name, rows):
        table = write_table(tmp_path / name, [rows])
        return CotrainStream(small_recipe({"path": root, "embodiment": LABELLED, "annotations": [table]}))

    state = json.loads(json.dumps(stream("labels.parquet", 20).state_dict()))
    stream("moved.parquet", 20).load_state_dict(state)
    with pytest.raises(CotrainError, match="values"):
        stream("labels.parquet", 19).load_state_dict(state)


class Explodes:
    def __reduce__(self):
        return pytest.fail, ("It was unpickled.",)


def pickled(folder):
    item = write_arrays(folder, [20, 20])
    np.save(folder / "1.npy", np.array([Explodes()] * 20))
    (folder / "0.pkl").write_bytes(pickle.dumps(Explodes()))
    return item


@pytest.mark.parametrize(
    ("write", "file", "phrase"),
    [
        (lambda path: write_arrays(path, [20, 19]), "1.npy", "19 values"),
        (lambda path: write_arrays(path, [20] * 3), "{episode}.npy", "2.npy"),
        (lambda path: write_arrays(path, []), "{episode}.npy", "no file"),
        (pickled, "1.npy", "allow_pickle"),
        (lambda path: write_table(path.with_suffix(".parquet"), [20, 21]), ".parquet", "20 rows"),
        (lambda path: write_table(path.with_suffix(".parquet"), [20] * 3), ".parquet", r"episode\(s\) 2"),
        (lambda path: write_table(path.with_suffix(".parquet"), [5, 5], names=[0, 0]), ".parquet", "two values"),
        (lambda path: write_table(path.with_suffix(".parquet"), [5], key="take"), ".parquet", "episode_index"),
        (lambda path: write_table(path.with_suffix(".parquet"), [5], action=1.0), ".parquet", "already"),
        (lambda path: str(path.with_suffix(".parquet")), ".parquet", "no such file"),
    ],
)
def test_a_fault_is_an_error_that_names_the_file(tmp_path, small_recipe, write, file, phrase):
    robot = RAW | {"action": LABELLED["action"]}
    entry = {
        "path": painted_dataset(tmp_path / "data", [20, 20]),
        "embodiment": robot,
        "annotations": [write(tmp_path / "labels")],
    }
    with pytest.raises(CotrainError, match=phrase) as caught:
        CotrainStream(small_recipe(entry))
    assert caught.value.file.endswith(file)


def test_a_mistyped_folder_of_arrays_is_refused_at_once(tmp_path, small_recipe):
    entry = {
        "path": write_files(tmp_path / "clips", {"a.mp4": 0}),
        "annotations": [{"column": "x", "files": f"{tmp_path}/absent/{{stem}}.npy"}],
    }
    with pytest.raises(CotrainError, match="matches no file"):
        CotrainStream(small_recipe(entry))
