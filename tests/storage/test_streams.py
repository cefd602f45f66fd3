"""A stream from a bucket is the stream from disk."""

import io
import json
import logging
import math
import multiprocessing
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import av
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from cotrain import CotrainDataset, CotrainStream
from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, Outage
from cotrain.formats.detect import matching_datasets, open_dataset
from cotrain.storage.addresses import storage_at
from cotrain.testing import Encoding, write_video
from tests.fetching import wait_for_fetching
from tests.formats.clip_files import clip_bytes, write_files, write_tar
from tests.formats.hdf5_files import film, numbers, write_episode
from tests.formats.rlds_writing import simple_episode, write_rlds
from tests.painted import RAW, painted_dataset
from tests.reading.test_images import FRONT, store_pictures
from tests.s3_server import KEY, SECRET, TOKEN

FORMATS = {
    "v2": {"embodiment": RAW},
    "v3": {"embodiment": RAW},
    "rlds/1.0.0": {"fps": 10},
    "hdf5": {"fps": 10},
    "hdf5/episode_1.hdf5": {"fps": 10},
    "clips": {},
    "clips/list.jsonl": {},
    "tars": {},
}


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats") / "all of them"
    painted_dataset(root / "v2", cameras=2)
    painted_dataset(root / "v3", version="v3.0")
    recorded = [(film(number, 30), numbers(number, 30, 14), numbers(number, 30, 14) + 0.5) for number in range(3)]
    write_rlds(root / "rlds/1.0.0", [simple_episode(*one, "wave") for one in recorded])
    for number, (frames, *rest) in enumerate(recorded):
        write_episode(root / f"hdf5/episode_{number}.hdf5", {"top": frames}, *rest, "wave")
    rows = [{"video": name, "caption": "wave"} for name in ("a.mp4", "é #1.mp4")]
    write_files(root / "clips", {"a.mp4": 0, "é #1.mp4": 1, "list.jsonl": rows})
    write_tar(root / "tars/0.tar", {"a.mp4": clip_bytes(0), "a.txt": b"wave", "b.mp4": clip_bytes(1), "b.txt": b"nod"})
    return root


@pytest.fixture(scope="module")
def bucket(disk, s3_server):
    return s3_server.upload(disk)


@pytest.fixture
def stream(small_recipe, s3):
    made = []

    def make(*datasets, **overrides):
        made.append(CotrainStream(small_recipe(*datasets, **{"batch_size": 2} | overrides)))
        return made[-1]

    yield make
    for one in made:
        one.close()


def until(is_so):
    deadline = time.monotonic() + 120
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def every_format(root):
    return [{"path": f"{root}/{name}", **keys} for name, keys in FORMATS.items()]


def taken(batches, count=None):
    return [{key: value.numpy().tobytes() for key, value in batch.items()} for batch in islice(batches, count)]


def test_every_format_gives_the_same_bytes_and_resumes_either_way(disk, bucket, stream, caplog):
    local, remote = stream(*every_format(disk)), stream(*every_format(bucket), num_workers=1)
    expected = taken(local, 12)
    assert taken(remote, 12) == expected
    seen = np.concatenate([np.frombuffer(batch["dataset_index"], np.int64) for batch in expected])
    assert set(seen) == set(range(len(FORMATS)))

    from_disk, from_bucket = local.state_dict(), remote.state_dict()
    following = taken(local, 3)
    taken(remote, 1)
    local.load_state_dict(from_bucket)
    remote.load_state_dict(from_disk)
    assert taken(local, 3) == taken(remote, 3) == following
    said = json.dumps(from_bucket) + remote.recipe.model_dump_json() + repr(remote) + caplog.text
    assert not any(secret in said for secret in (KEY, SECRET, TOKEN))


def test_an_fsspec_address_gives_the_same_bytes(disk, stream):
    entries = [[{"path": f"{root}/v[23]", "embodiment": RAW}] for root in (disk, f"file://{disk}")]
    assert taken(stream(*entries[0]), 4) == taken(stream(*entries[1]), 4)


@pytest.mark.parametrize(
    ("pattern", "format", "count"),
    [("*", None, 6), ("v?", None, 2), ("**", None, 3), ("*/episode_[01].hdf5", None, 2), ("h*/**", "hdf5", 1)],
)
def test_a_glob_matches_what_it_does_on_disk(disk, bucket, s3, pattern, format, count):
    found = matching_datasets(f"{bucket}/{pattern}", 0, format)
    assert [one.replace(bucket, str(disk)) for one in found] == matching_datasets(f"{disk}/{pattern}", 0, format)
    assert len(found) == count


def test_failing_requests_and_an_absent_server_change_nothing(disk, bucket, stream, s3, monkeypatch):
    warnings = []

    def come_back(*said):
        warnings.append(said)
        s3.proxy.away_until = 0

    def entries(root):
        return every_format(root)[:3]

    expected = taken(stream(*entries(disk)), 6)
    s3.proxy.fault_share, s3.proxy.away_until = 0.5, math.inf
    monkeypatch.setattr("cotrain.storage.retry.log.warning", come_back)
    remote = stream(*entries(bucket))
    assert taken(remote, 6) == expected
    assert set(s3.proxy.faults) == {"away", "error", "throttled", "cut", "dropped"}
    assert remote.metrics.skips == 0
    assert "broke off the connection" in str(warnings[0])


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    """One episode of 4,000 frames that hardly compress."""
    root = tmp_path_factory.mktemp("long") / "long"
    root.mkdir()
    frames = np.random.default_rng(0).integers(0, 256, (4000, 48, 64, 3), np.uint8)
    write_video(root / "a.mp4", frames, 10, Encoding(keyframe_interval=10, quality=10, options={"preset": "ultrafast"}))
    (root / "a.txt").write_text("wave")
    return root


@pytest.mark.skipif(not hasattr(av.video.VideoStream, "index_entries"), reason="this PyAV cannot locate packets")
def test_windows_are_fetched_early_in_a_request_each_and_no_more_of_a_long_file(long_video, stream, s3, monkeypatch):
    remote = stream(s3.upload(long_video), batch_size=1)
    s3.proxy.reset()
    next(remote)
    wait_for_fetching()
    served = list(s3.proxy.served)
    assert 8 < len(served) <= 1 + 16 + 1
    assert sum(one.size for one in served) < (long_video / "a.mp4").stat().st_size / 4

    monkeypatch.setattr("cotrain.loader.sample.SampleLoader.fetch", lambda *_: None)
    taken(remote, 16)
    assert s3.proxy.served == served


def test_with_workers_the_training_process_opens_no_video(long_video, stream, s3, monkeypatch):
    remote = stream(s3.upload(long_video), batch_size=1, num_workers=1)
    opened = []
    monkeypatch.setattr("av.open", lambda *arguments, **_: opened.append(arguments))
    s3.proxy.reset()
    taken(remote, 2)
    until(lambda: len(s3.proxy.served) >= 10)  # those that are queued too
    assert opened == []


def test_validation_a_fork_and_a_copy_change_no_batch(disk, bucket, stream):
    keys = {"validation": {"max_windows": 4}}
    entries = [{"path": f"{root}/v2", "embodiment": RAW, "validation_episodes": [1]} for root in (disk, bucket)]
    local, remote = stream(entries[0], **keys), stream(entries[1], num_workers=2, **keys)
    held_out = taken(local.validation_loaders()[0])
    for _ in range(4):
        assert taken(remote, 2) == taken(local, 2)
        assert taken(remote.validation_loaders()[0]) == held_out

    assert taken(remote, 1) == taken(local, 1)
    expected, (ours, theirs) = taken(local, 2), multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(taken(remote, 2)))
    child.start()
    assert ours.poll(120)
    assert ours.recv() == expected
    child.join()
    with pickle.loads(pickle.dumps(remote)) as copy:
        assert taken(copy, 2) == taken(remote, 2) == expected


def test_a_value_that_one_thread_is_fetching_keeps_no_other_waiting():
    both_inside = threading.Barrier(2, timeout=30)

    class Remote:
        @cached_property
        def index(self):
            return both_inside.wait()

    with ThreadPoolExecutor(2) as threads:
        arrivals = list(threads.map(lambda one: one.index, remotes := [Remote(), Remote()]))
    assert sorted(arrivals) == [0, 1]
    assert [one.index for one in remotes] == arrivals


def test_what_lies_between_a_window_and_a_distant_goal_is_not_fetched(long_video, s3):
    track = open_dataset(s3.upload(long_video)).reader().track(0, "video")
    s3.proxy.reset()
    together = track.read(rows := np.array([503, 500, 3999, 1500])).clip
    assert sum(one.size for one in s3.proxy.served) < (long_video / "a.mp4").stat().st_size / 10
    alone = [track.read(row[None]).clip.pixels[0] for row in rows]
    np.testing.assert_array_equal(together.pixels[together.order], alone)


@pytest.mark.parametrize("name", ["v2", "rlds/1.0.0", "hdf5", "tars"])
def test_all_that_a_window_reads_was_fetched_ahead(bucket, stream, s3, monkeypatch, tmp_path, name):
    remote = stream({"path": f"{bucket}/{name}", **FORMATS[name]})
    monkeypatch.setenv("COTRAIN_BLOCK_CACHE", str(tmp_path / "empty"))
    next(remote)
    wait_for_fetching()
    s3.proxy.reset()
    taken(remote, 8)
    wait_for_fetching()
    assert s3.proxy.served == []


def test_a_forked_worker_reads_and_leaves_its_parent_able_to(disk, bucket, small_recipe, s3, monkeypatch, tmp_path):
    local, remote = (CotrainDataset(small_recipe(f"{root}/v2"), length=3) for root in (disk, bucket))
    monkeypatch.setenv("COTRAIN_BLOCK_CACHE", str(tmp_path / "empty"))
    forked = DataLoader(remote, collate_fn=remote.collator(), num_workers=1, multiprocessing_context="fork", timeout=99)
    assert taken(forked) == taken(DataLoader(local, collate_fn=local.collator()))
    assert storage_at(bucket, 0).has("tars/0.tar")


def test_held_out_windows_are_the_same(disk, bucket, stream):
    entries = [{"path": f"{root}/v2", "embodiment": RAW, "validation_episodes": [1]} for root in (disk, bucket)]
    local, remote = (taken(stream(one, validation={"max_windows": 4}).validation_loaders()[0]) for one in entries)
    assert local == remote != []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s3, address, content: s3.put(address, content[::-1]), "it has been replaced since set-up"),
        (lambda s3, address, content: s3.put(address, b"short"), "it has been replaced since set-up"),
        (lambda s3, address, content: s3.delete(address), "it was there at set-up, and has gone"),
    ],
)
def test_an_object_that_changes_under_a_run_is_named(long_video, stream, s3, change, message):
    remote = stream(address := s3.upload(long_video), on_error={"retry_seconds": 0})
    change(s3, f"{address}/a.mp4", (long_video / "a.mp4").read_bytes())
    with pytest.raises(Outage, match=f"{address}/a.mp4: .*{message}"):
        taken(remote, 8)
    assert remote.metrics.skips == 0


def test_a_picture_file_that_goes_under_a_run_costs_no_sample(tmp_path, stream, s3):
    root = painted_dataset(tmp_path / "pictures", (14,))
    (folder := root / f"images/{FRONT}/episode_000000").mkdir(parents=True)
    store_pictures(root, lambda content, _, frame: (folder / f"{frame}.png").write_bytes(content) and f"{frame}.png")
    remote = stream(address := s3.upload(root), on_error={"retry_seconds": 0})
    s3.delete(f"{address}/images/{FRONT}/episode_000000/6.png")
    with pytest.raises(Outage, match=r"6\.png: .*it was there at set-up, and has gone"):
        taken(remote, 8)


def test_the_files_that_a_recipe_names_may_be_in_a_bucket(disk, stream, s3, tmp_path):
    entry, folder = {"path": f"{disk}/v2", "embodiment": RAW | {"normalize": "q99"}}, tmp_path / "named"
    torch.save({"weights": torch.ones(9), "data": stream(entry).state_dict()}, checkpoint := io.BytesIO())
    stream(entry).processor().save(folder / "processor")
    files = {"bad/a.yaml": "[0]", "bad/b.yaml": "[]", "used.json": "[0, 1]", "last.ckpt": checkpoint.getvalue()}
    write_files(folder, files | {"words.yaml": "pick up the cube: [lift it]"})
    address = s3.upload(folder)

    def batches(root, pinned):
        named = {"exclude_episodes": "bad/*.yaml", "episodes": "used.json", "paraphrases": "words.yaml"}
        keys = {key: f"{root}/{name}" for key, name in named.items()}
        return taken(stream(entry | keys, statistics={"file": f"{root}/{pinned}"}), 3)

    assert batches(address, "processor") == batches(address, "last.ckpt") == batches(folder, "processor")
    for key in ("episodes", "statistics"):
        with pytest.raises(CotrainError, match=f"{address}/absent.json: .*(no such file|missing)"):
            stream(entry | {key: f"{address}/absent.json"})


def test_refused_credentials_end_set_up_with_the_cause_and_without_themselves(bucket, stream, s3, caplog):
    def refuse(request):
        return 403, [], f"<Error><Code>InvalidAccessKeyId</Code><Echo>{request.headers}</Echo></Error>".encode()

    s3.proxy.intercept = refuse
    caplog.set_level(logging.INFO)
    with pytest.raises(Outage, match=r"refused the credentials from env: 403 InvalidAccessKeyId.*AWS_") as caught:
        stream(f"{bucket}/v2", on_error={"retry_seconds": 0.1})
    error, said = caught.value, caplog.text
    while error:
        error, said = error.__cause__ or error.__context__, f"{said} {error!r}"
    assert not any(secret in said for secret in (KEY, SECRET, TOKEN))
