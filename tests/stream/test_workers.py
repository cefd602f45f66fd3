"""Worker processes: their lives and deaths change no batch, and leave nothing behind."""

import gc
import json
import os
import re
import resource
import signal
import sys
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import psutil
import pytest

from cotrain import CotrainError, CotrainStream, register_transform
from cotrain.loader.distributed import frame_cache_bytes, worker_count
from cotrain.loader.pool import Pool
from cotrain.recipe.loading import load_mixture
from cotrain.render.memory import Buffers
from tests.painted import RAW, paint, painted_dataset
from tests.stream.damage import cut, set_action, video_of
from tests.stream.fatal_job import abort_on_3
from tests.stream.launching import PROGRAMS, Job
from tests.stream.recording import Recorder, digests, stream_of, trainer_with, workers
from tests.takes_format import write_take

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


def test_a_worker_that_hangs_is_replaced(mixed, caplog, monkeypatch):
    monkeypatch.setattr("cotrain.loader.prefetch._ANSWER_S", 5)
    others = set(workers())
    with CotrainStream(mixed(num_workers=1, on_error={"retry_seconds": 0}).recipe) as stream:
        kept = [next(stream)]
        (stuck,) = set(workers()) - others
        stuck.suspend()
        kept += islice(stream, 19)
    assert samples_of(kept) == stream_of(mixed(), 20)
    assert re.search(r"A worker process gave no answer for \d+ s", caplog.text)
    assert not stuck.is_running()


def test_a_sample_that_kills_every_worker_ends_the_run_and_is_named(mixed):
    @register_transform("fatal")
    def fatal(sample, rng):
        return os.abort() if sample["position"] == 3 else sample

    with CotrainStream(mixed(num_workers=1, transforms=["fatal"], batch_size=1).recipe) as stream:
        with pytest.raises(CotrainError, match=r"episode \d+, start \d+: 4 worker processes in a row failed.*Aborted"):
            list(islice(stream, 9))
        assert stream.position == 3


def test_quick_jobs_are_not_blamed_for_the_death_that_follows_them():
    pool = Pool(None, workers=1, time_limit_s=60)
    *before, fatal, after = [pool.submit(abort_on_3, None, number) for number in range(5)]
    assert [future.result() for future in (*before, after)] == [0, 1, 2, 4]
    with pytest.raises(CotrainError, match="in a row failed"):
        fatal.result()


def test_a_scripts_own_step_transform_and_format_run_in_the_workers(tmp_path, small_recipe):
    write_take(tmp_path, 3, [paint(row, 3, 0) for row in range(20)])
    embodiment = {
        "action": [{"name": "joints", "column": "action"}],
        "steps": [{"step": "amplify", "parts": ["joints"], "only": "action"}],
    }
    entry = {"path": tmp_path, "format": "own takes", "embodiment": embodiment}
    recipe = small_recipe(entry, transforms=["signed"], batch_size=2)
    with Job(PROGRAMS / "own_code_in_main.py", json.dumps(recipe)) as job:
        status, output = job.finish()
    assert status == 0, output
    here, there = json.loads(output.splitlines()[-1]).values()
    assert here["samples"] == there["samples"]
    assert all(here["made here"]) and not any(there["made here"])


@pytest.mark.parametrize(
    "change",
    [
        lambda sample: {"images": sample["images"][::-1], "first": sample["images"][0]},
        lambda sample: {"images": sample["images"][:, ::2] / 255},
        lambda sample: {"goal_image": sample["images"][0], "images": sample["images"] // 2},
    ],
    ids=["a view", "another shape", "another canvas"],
)
def test_a_transforms_pictures_reach_the_batch(mixed, change):
    register_transform("repaint")(lambda sample, rng: sample | change(sample))
    with CotrainStream(mixed(num_workers=1, transforms=["repaint"], window={"goal": "last"}).recipe) as stream:
        assert samples_of(islice(stream, 3)) == digests(stream.sample_at(range(6)))


def test_a_transforms_own_error_and_one_that_cannot_travel_are_raised(mixed):
    class Refusal(Exception):
        pass

    def refuse(sample, rng):
        raise Refusal("no")

    lock = threading.Lock()
    register_transform("refuse")(refuse)
    register_transform("locked")(lambda sample, rng: lock and sample)
    for name, kind, message in (("refuse", Refusal, "no"), ("locked", CotrainError, "cannot be sent.*num_workers: 0")):
        with (
            CotrainStream(mixed(num_workers=1, transforms=[name]).recipe) as stream,
            pytest.raises(kind, match=message),
        ):
            next(stream)


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_canvases_are_used_again(mixed, monkeypatch, batch_size):
    leased, lease = set(), Buffers.lease

    def noted(buffers, shape):
        leased.add((made := lease(buffers, shape)).buffer.key)
        return made

    monkeypatch.setattr(Buffers, "lease", noted)
    with CotrainStream(mixed(num_workers=1).recipe, batch_size=batch_size) as stream:
        deque(islice(stream, 48), maxlen=1)
    assert len(leased) <= 8 / batch_size + 4


def test_a_stream_that_is_dropped_ends_its_workers(mixed, canvases):
    others = set(workers())
    next(CotrainStream(mixed(num_workers=1).recipe))
    assert set(workers()) <= others


@pytest.mark.parametrize("num_workers", [0, 1])
def test_bad_samples_keep_no_canvas(tmp_path, small_recipe, canvases, num_workers):
    root = painted_dataset(tmp_path / "arm", lengths=(40,) * 4)
    cut(video_of(root, 1))
    set_action(root, 2, 20, float("nan"))
    recipe = small_recipe({"path": root, "embodiment": RAW}, on_error={"max_skip_fraction": 1})
    with CotrainStream(recipe, batch_size=8, num_workers=num_workers) as stream:
        deque(islice(stream, 20), maxlen=0)
        assert stream.metrics.skips > 40
        assert len(canvases) <= 3


def test_closing_frees_every_canvas_that_the_user_does_not_hold(mixed, canvases):
    with CotrainStream(mixed(num_workers=1).recipe, batch_size=1) as stream:
        kept = deque(islice(stream, 20), maxlen=3)
    assert len(canvases) == 3
    kept.pop()
    assert len(canvases) == 2


def test_a_lack_of_open_files_is_named(mixed):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with CotrainStream(mixed(num_workers=1).recipe, batch_size=1) as stream:
        next(stream)
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 8, limits[1]))
        try:
            with pytest.raises(CotrainError, match="ulimit -n"):
                list(islice(stream, 100))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        position = stream.position
        assert digests(next(stream)) == digests(stream.sample_at(position))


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
    assert (worker_count(recipe, 8, tmp_path), frame_cache_bytes(recipe, 8, tmp_path)) == (16, 32 * GIB)
    for name, content in CGROUPS[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (worker_count(recipe, 2, tmp_path), frame_cache_bytes(recipe, 2, tmp_path)) == (12, 4 * GIB)


@pytest.mark.parametrize(
    ("variables", "own_cores", "launchers_cores", "expected"),
    [
        ({"LOCAL_WORLD_SIZE": "8"}, 128, 128, 16),
        ({"LOCAL_WORLD_SIZE": "4"}, 8, 8, 2),  # one cpuset for all
        ({"LOCAL_WORLD_SIZE": "4"}, 8, 128, 8),  # each bound to its own
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "1"}, 128, 128, 16),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "2"}, 128, 128, 32),
        ({"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "8"}, 8, 128, 2),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 128, 128, 64),
    ],
)
def test_a_rank_takes_its_share_of_the_cores(mixed, monkeypatch, variables, own_cores, launchers_cores, expected):
    recipe, machine = mixed(num_workers="auto").recipe, psutil.virtual_memory()._replace(total=1024 * GIB)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(own_cores if pid == os.getpid() else launchers_cores))
    monkeypatch.setattr("psutil.virtual_memory", lambda: machine)
    monkeypatch.setattr("cotrain.loader.distributed._cgroups", lambda *_: ())
    assert CotrainStream(recipe, rank=3, world_size=20).num_workers == expected
