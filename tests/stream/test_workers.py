"""Worker processes: their lives and deaths change no batch, and leave nothing behind."""

import gc
import json
import signal
import sys
import weakref
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import psutil
import pytest

from cotrain import CotrainStream
from cotrain.recipe.loading import load_mixture
from cotrain.render.memory import Buffers
from cotrain.stream.resources import frame_budget_bytes, worker_count
from tests.painted import RAW, painted_dataset
from tests.stream.damage import cut, set_action, video_of
from tests.stream.launching import PROGRAMS, Job
from tests.stream.recording import Recorder, digests, stream_of, trainer_with, workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


@pytest.fixture
def canvases(monkeypatch):
    """Those that the test's streams have, with nothing left to the garbage collector."""
    alive, lease = weakref.WeakValueDictionary(), Buffers.lease

    def noted(buffers, shape):
        one = lease(buffers, shape)
        alive[one.buffer.key] = one.buffer
        return one

    monkeypatch.setattr(Buffers, "lease", noted)
    gc.disable()
    yield alive
    gc.enable()


def samples_of(batches):
    return [sample for batch in batches for sample in digests(batch)]


def named_maps():
    return {one.path for one in psutil.Process().memory_maps() if one.path.startswith("/dev/shm/")}


def test_a_killed_worker_changes_no_batch_and_100_batches_can_be_kept(mixed, caplog):
    others, named_memory = set(workers()), set(Path("/dev/shm").iterdir())
    mapped = named_maps()
    with CotrainStream(mixed(num_workers=2).recipe) as stream:
        kept = list(islice(stream, 10))
        victim, _ = set(workers()) - others
        victim.kill()
        kept += islice(stream, 90)
        assert named_maps() <= mapped  # other tests' libraries keep semaphores there
        assert not [path for path in set(Path("/dev/shm").iterdir()) - named_memory if "cotrain" in path.name]
    assert set(workers()) <= others
    assert samples_of(kept) == stream_of(mixed(), 100)
    assert "A worker process ended (Killed)" in caplog.text


@pytest.mark.parametrize(("batch_size", "burst"), [(1, 8), (3, 3), (8, 1)])
def test_shots_are_submitted_in_bursts_into_canvases_that_are_used_again(mixed, monkeypatch, batch_size, burst):
    leased, lease = [], Buffers.lease

    def noted(buffers, shape):
        leased.append((stream.position, (one := lease(buffers, shape)).buffer.key))
        return one

    monkeypatch.setattr(Buffers, "lease", noted)
    with CotrainStream(mixed(num_workers=1).recipe, batch_size=batch_size) as stream:
        deque(islice(stream, 24), maxlen=1)
        early = {key for _, key in leased}
        leased.clear()
        deque(islice(stream, 24), maxlen=1)
    assert set(Counter(position for position, _ in leased).values()) == {burst}
    assert {key for _, key in leased} <= early


@pytest.mark.parametrize("num_workers", [0, 1])
def test_bad_samples_keep_no_canvas(tmp_path, small_recipe, canvases, num_workers):
    root = painted_dataset(tmp_path / "arm", lengths=(40,) * 4)
    cut(video_of(root, 1))
    set_action(root, 2, 20, float("nan"))
    recipe = small_recipe({"path": root, "embodiment": RAW}, on_error={"max_skip_fraction": 1})
    with CotrainStream(recipe, batch_size=8, num_workers=num_workers) as stream:
        deque(islice(stream, 20), maxlen=0)
        assert stream.tally.skips > 40
        assert len(canvases) <= 3


def test_closing_frees_every_canvas_that_the_user_does_not_hold(mixed, canvases):
    with CotrainStream(mixed(num_workers=1).recipe, batch_size=1) as stream:
        kept = deque(islice(stream, 20), maxlen=3)
    assert len(canvases) == 3
    kept.pop()
    assert len(canvases) == 2


def test_very_many_workers_need_no_more_than_the_usual_open_files(mixed):
    before = psutil.Process().num_fds()
    with CotrainStream(mixed(num_workers=192, sampling={"lanes": 1}).recipe, batch_size=1) as stream:
        kept = list(islice(stream, 400))
        assert psutil.Process().num_fds() - before < 1024 - 192  # with one lane, only one of them has started
    assert len(kept) == 400


def test_one_thread_may_validate_while_another_takes_training_batches(mixed):
    expected = stream_of(mixed(), 200)
    with CotrainStream(mixed(num_workers=2).recipe) as stream, ThreadPoolExecutor(1) as feeder:
        held_out = samples_of(loader := stream.validation_loaders()[0])
        training = feeder.submit(samples_of, islice(stream, 200))
        while not training.done():
            assert samples_of(loader) == held_out
    assert training.result() == expected


def test_a_script_with_no_guard_loads_forks_and_leaves_no_process_when_killed(mixed):
    recipe = mixed(num_workers=1).recipe.model_dump_json(exclude_unset=True)
    with Job(PROGRAMS / "load_without_a_guard.py", recipe) as job:
        status, output = job.finish()  # which waits until every process of the job has gone
    said = {
        key: value for line in output.splitlines() if line.startswith("{") for key, value in json.loads(line).items()
    }
    expected = stream_of(mixed(), 5)
    assert status == -signal.SIGKILL, output
    assert len(said["workers"]) == 1
    assert said["samples"] == expected[:8]
    assert said["in a fork"] == said["after it"] == expected[8:]


@pytest.mark.parametrize("fails", [False, True])
def test_validation_shares_the_workers_and_a_fit_ends_them(mixed, fails):
    others, seen = set(workers()), set()

    class Watcher(Recorder):
        def on_validation_batch_end(self, *_, **__):
            seen.update(workers())

        def on_train_batch_end(self, *_):
            seen.update(workers())
            if fails and self.current_epoch:
                raise ZeroDivisionError

    try:
        trainer_with(max_epochs=2).fit(model := Watcher(), datamodule=mixed(num_workers=1))
    except ZeroDivisionError:
        assert fails
    assert model.samples == stream_of(mixed(), 7 if fails else 12)
    assert len(seen - others) == 1
    assert set(workers()) <= others


def test_the_switch_interval_is_left_alone(mixed):
    before = sys.getswitchinterval()
    with CotrainStream(mixed(num_workers=1).recipe) as stream:
        next(stream)
        assert sys.getswitchinterval() == before


GIB = 2**30
CGROUPS = {
    "version 2": {
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/cpu.max": "2400000 100000",
        "sys/fs/cgroup/job/memory.max": str(32 * GIB),
        "sys/fs/cgroup/job/step/cpu.max": "max 100000",
        "sys/fs/cgroup/job/step/memory.max": "max",
    },
    "version 1": {
        "proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/job",
        "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "2400000",
        "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": str(32 * GIB),
    },
}


@pytest.mark.parametrize("version", CGROUPS)
def test_workers_and_memory_follow_the_control_group(tmp_path, monkeypatch, version):
    monkeypatch.setattr("os.cpu_count", lambda: 128)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(128))
    machine = psutil.virtual_memory()._replace(total=1024 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: machine)
    recipe = load_mixture({"datasets": ["any"]})
    assert (worker_count(recipe, 8, tmp_path), frame_budget_bytes(recipe, 8, tmp_path)) == (16, 32 * GIB)
    for name, content in CGROUPS[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (worker_count(recipe, 2, tmp_path), frame_budget_bytes(recipe, 2, tmp_path)) == (12, 4 * GIB)
