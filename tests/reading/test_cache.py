"""The cache may cost time, but never a result."""

import logging
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

from cotrain.cache import cached
from tests.reading.editing import edit_table, encode, pictures, table_path, video_path, write_lines
from tests.reading.expecting import assert_same_batch, assert_window, prompt_of, warnings_with

ARRAYS = {"first": np.arange(5), "second": np.ones(3)}
PREAMBLE = "import os, sys, numpy as np; from cotrain.cache import cached\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never():
    raise AssertionError("the result should have been in the cache")


def test_a_kill_during_a_write(folder):
    # The kernel kills the writer in the middle of its file.
    program = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
cached("kind", "key", lambda: {"first": np.zeros(10_000)})
"""
    assert subprocess.run([sys.executable, "-B", "-c", PREAMBLE + program]).returncode == -signal.SIGXFSZ
    assert [path.stat().st_size for path in folder.rglob("*.partial")] == [4000]
    assert_same_batch(cached("kind", "key", lambda: ARRAYS), ARRAYS)
    assert_same_batch(cached("kind", "key", never), ARRAYS)
    assert not list(folder.rglob("*.partial"))


def test_two_processes_compute_an_entry_once(folder):
    program = """
def compute():
    print("computing", flush=True)
    sys.stdin.readline()
    return {"first": np.array(os.getpid())}
print("asking", flush=True)
print(cached("kind", "key", compute)["first"], flush=True)
"""

    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([sys.executable, "-c", PREAMBLE + program], text=True, **pipes)

    with start() as first:
        assert [first.stdout.readline(), first.stdout.readline()] == ["asking\n", "computing\n"]
        with start() as second:
            assert second.stdout.readline() == "asking\n"
            assert first.communicate("\n", timeout=60)[0] == second.communicate("\n", timeout=60)[0] == f"{first.pid}\n"


def test_any_damage_to_an_entry_is_noticed(folder, caplog):
    caplog.set_level(logging.ERROR, "cotrain.cache")
    cached("kind", "key", lambda: ARRAYS)
    (path,) = folder.rglob("*.npz")
    sound = path.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 0x40]) + sound[at + 1 :] for at in range(0, len(sound), 3)]
    for damaged in (b"", sound[:-1], sound[:100], *flipped):
        path.write_bytes(damaged)
        assert list(cached("kind", "key", lambda: {"again": np.ones(1)})) == ["again"]
    assert list(cached("kind", "key", never)) == ["again"]


def test_a_full_disk(folder, caplog):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    large = {"first": np.arange(2**21)}
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, before[1]))
    try:
        results = [cached("kind", key, lambda: large) for key in "ab"]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    for result in results:
        assert_same_batch(result, large)
    assert not [path for path in folder.rglob("*.*") if path.suffix != ".lock"]
    assert len(warnings_with(caplog, "cannot be written")) == 1


def test_a_folder_that_cannot_be_made(v2, infer, folder, monkeypatch, caplog):
    expected = infer(v2).sample_at(range(4))
    (folder / "file").touch()
    monkeypatch.setenv("COTRAIN_CACHE", str(folder / "file/cache"))
    assert_same_batch(infer(v2).sample_at(range(4)), expected)
    assert len(warnings_with(caplog, "Set COTRAIN_CACHE")) == 1


def test_a_read_only_folder_is_still_read(folder):
    cached("kind", "old", lambda: ARRAYS)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555)
    program = """
import filelock, zipfile, encodings.cp437
os.chdir(os.environ["COTRAIN_CACHE"])
os.environ["COTRAIN_CACHE"] = "."
if os.geteuid() == 0:  # whom permissions do not bind
    os.seteuid(65534)
print(cached("kind", "old", dict)["first"], cached("kind", "new", lambda: {"first": np.arange(2)})["first"])
"""
    done = subprocess.run([sys.executable, "-c", PREAMBLE + program], capture_output=True, text=True)
    assert done.stdout == "[0 1 2 3 4] [0 1]\n", done.stderr
    assert "cannot be written (Permission denied)" in done.stderr


def test_a_second_set_up_writes_nothing_and_agrees(v2, infer, folder):
    first = infer(v2).sample_at(range(4))
    written = {path: path.stat().st_mtime_ns for path in folder.rglob("*.npz")}
    assert_same_batch(infer(v2).sample_at(range(4)), first)
    assert written and {path: path.stat().st_mtime_ns for path in folder.rglob("*.npz")} == written


def test_a_changed_table_is_noticed_although_its_time_is_put_back(v2, infer, folder, monkeypatch):
    path, before = table_path(v2, 1), infer(v2).sample(0, 0, 0)
    status = path.stat()
    edit_table(path, {"action": [[100.0] * 4] * 20})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = infer(v2).sample(0, 0, 0)
    assert not np.array_equal(after["action"], before["action"])
    monkeypatch.setenv("COTRAIN_CACHE", str(folder / "fresh"))
    assert_same_batch(after, infer(v2).sample(0, 0, 0))


def test_changed_tasks_and_videos_are_noticed(v2, load):
    rows = np.arange(20)
    encode(video_path(v2, 1), pictures(1, 20), ticks=rows * 6000 + rows % 3 * 700)
    assert_window(load(v2), 1, 2)
    encode(video_path(v2, 1), pictures(1, 20), ticks=rows * 6000 + rows % 4 * 900)
    write_lines(v2 / "meta/tasks.jsonl", [{"task_index": 0, "task": "wipe the table"}])
    data = load(v2)
    assert_window(data, 1, 2)
    assert "wipe the table" in prompt_of(data)
