"""An outage costs time, and never a sample, a statistic or a later run."""

import errno
import json
import mmap
import threading
from itertools import islice

import av
import pytest

from cotrain import CotrainError, CotrainStream
from cotrain.errors import DataFault, Outage
from cotrain.recipe.loading import load_mixture
from cotrain.storage import local as folder
from cotrain.storage.addresses import matching_folders
from cotrain.tools.check.run import check
from tests.painted import painted_dataset
from tests.reading.failing import failing, now_and_then
from tests.stream.damage import table_of, video_of
from tests.stream.launching import PROGRAMS, Job
from tests.stream.recording import digests

# What NFS, SMB, Lustre and FUSE mounts give.
NAMES = """EIO ESTALE ENOTCONN ETIMEDOUT EACCES EPERM EKEYEXPIRED ENOKEY EHOSTDOWN EHOSTUNREACH ENETDOWN ENETUNREACH
    ENETRESET ECONNRESET ECONNREFUSED ECONNABORTED ESHUTDOWN EPIPE EAGAIN EBUSY EINTR ENOLCK ENOMEM ENOBUFS EMFILE
    ENFILE ENODEV ENXIO EREMOTEIO EPROTO EINVAL EBADF ENOENT ENOTDIR"""
ERRNOS = [name for name in NAMES.split() if hasattr(errno, name)]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("COTRAIN_CACHE", str(tmp_path / "cache"))
    return painted_dataset(tmp_path / "arm", lengths=(20, 20, 20))


@pytest.fixture
def recipe(root, small_recipe):
    def make(retry_seconds=30, **keys):
        on_error = {"retry_seconds": retry_seconds, "max_skip_fraction": 1}
        return small_recipe(root, batch_size=4, on_error=on_error, **keys)

    return make


def taken(stream, batches=3):
    return [sample for batch in islice(stream, batches) for sample in digests(batch)]


def test_each_errno_on_one_of_two_ranks_changes_nothing(recipe, tmp_path):
    (path := tmp_path / "recipe.json").write_text(json.dumps(recipe()))
    program = PROGRAMS / "outages_on_ranks.py"
    with Job(program, path, 0, *ERRNOS) as first, Job(program, path, 1, *ERRNOS) as second:
        for code, output in (first.finish(), second.finish()):
            assert code == 0, output
    for rank in range(2):
        report = json.loads(path.with_name(f"outages-{rank}.json").read_text())
        assert len(report["runs"]) == 2 * len(ERRNOS) + 1
        assert [name for name, run in report["runs"].items() if run != report["healthy"]] == []
        for name, failed in report["failures"].items():
            assert failed["set-up"] and failed["training"] and (failed["statistics"] or rank), name


@pytest.mark.parametrize("call", ["stat", "open", "read"])
@pytest.mark.parametrize("file_of", [table_of, video_of])
def test_a_lasting_failure_is_named_and_leaves_no_trace(root, recipe, tmp_path, monkeypatch, file_of, call):
    file = str(file_of(root, 1))
    with failing(file, errno.EIO, lambda made, _: made == call), pytest.raises(Outage) as raised:
        taken(CotrainStream(recipe(0.02)))
    assert f"{file}: reading keeps failing (Input/output error)" in str(raised.value)
    assert "on_error.retry_seconds" in str(raised.value) and "exclude" not in str(raised.value)
    later = CotrainStream(recipe())
    monkeypatch.setenv("COTRAIN_CACHE", str(tmp_path / "fresh"))
    healthy = CotrainStream(recipe())
    assert (later.state_dict(), taken(later)) == (healthy.state_dict(), taken(healthy))


def test_a_stream_waits_once_and_can_go_on_with_the_same_batch(root, recipe, caplog):
    expected, stream = taken(CotrainStream(recipe())), CotrainStream(recipe(0.02))
    with failing(root, errno.ESTALE), pytest.raises(Outage, match="Stale file handle"):
        next(stream)
    assert caplog.text.count("Trying again for up to 0.02 s") == 1
    assert taken(stream) == expected


def test_a_worker_waits_for_a_folder_that_has_gone(root, recipe, tmp_path):
    keys = {"frame_cache_mb": 0}
    expected = taken(CotrainStream(recipe(**keys)), 17)
    with CotrainStream(recipe(num_workers=1, **keys)) as stream:
        samples = taken(stream, 1)
        for gone in (root / "videos", root):
            away = gone.rename(tmp_path / "away")
            gone.mkdir()  # as an empty mount point
            back = threading.Timer(0.3, away.replace, [gone])
            back.start()
            samples += taken(stream, 8)
            back.join()
    assert samples == expected


def test_a_worker_gives_up_when_the_recipe_says(root, recipe, tmp_path):
    with CotrainStream(recipe(0.05, num_workers=1)) as stream:
        (root / "videos").rename(tmp_path / "away")
        with pytest.raises(Outage, match=r"\.mp4: reading keeps failing \(its whole folder has gone\), after 0 s"):
            next(stream)
        assert stream.metrics.skips == 0


def fail_first(monkeypatch, module, name, errors):
    real = getattr(module, name)

    def flaky(*given, **options):
        if errors:
            raise errors.pop()
        return real(*given, **options)

    monkeypatch.setattr(module, name, flaky)


@pytest.mark.parametrize(
    "error", [MemoryError(), av.error.MemoryError(errno.ENOMEM, "no memory"), OSError(errno.EMFILE, "Too many files")]
)
def test_a_shortage_while_decoding_is_waited_out(recipe, monkeypatch, error):
    expected, stream = taken(CotrainStream(recipe())), CotrainStream(recipe())
    fail_first(monkeypatch, av, "open", errors := [error] * 3)
    assert taken(stream) == expected
    assert not errors


@pytest.mark.parametrize(("is_scarce", "kind"), [(True, Outage), (False, DataFault)])
def test_ffmpeg_out_of_memory_blames_the_file_only_if_there_is_plenty(recipe, monkeypatch, is_scarce, kind):
    stream = CotrainStream(recipe(0.02))
    fail_first(monkeypatch, av, "open", [av.error.MemoryError(errno.ENOMEM, "no memory")] * 100)
    fail_first(monkeypatch, mmap, "mmap", [OSError(errno.ENOMEM, "no memory")] * 100 * is_scarce)
    with pytest.raises(kind, match="memory"):
        stream.sample(0, 1, 0)


def test_a_read_that_ends_early_is_not_a_cut_file(root, monkeypatch):
    connect, lengths = folder.Folder.connect, [10]

    def short(storage, name):
        file = connect(storage, name)
        read = file.read
        file.read = lambda size: read(lengths.pop() if lengths else size)
        return file

    monkeypatch.setattr(folder.Folder, "connect", short)
    assert folder.local_file(video_of(root, 0)).read_bytes() == video_of(root, 0).read_bytes()
    assert not lengths


@pytest.mark.parametrize("file_of", [table_of, video_of])
def test_an_absence_is_not_remembered(root, recipe, tmp_path, file_of):
    healthy = CotrainStream(recipe())
    expected = healthy.state_dict(), digests(healthy.sample(0, 1, 0))
    away = file_of(root, 1).rename(tmp_path / "away")
    with pytest.raises(DataFault, match="missing"):
        CotrainStream(recipe()).sample(0, 1, 0)
    away.rename(file_of(root, 1))
    later = CotrainStream(recipe())
    assert (later.state_dict(), digests(later.sample(0, 1, 0))) == expected


def test_a_glob_loses_no_dataset(root, tmp_path):
    for name in ("sets/a/one", "sets/a/two", "sets/b/three"):
        (tmp_path / name).mkdir(parents=True)
    expected, failures = [f"{tmp_path}/sets/{name}" for name in ("a/one", "a/two", "b/three")], []
    for seed in range(10):
        with failing(tmp_path / "sets", errno.EIO, now_and_then(seed)) as failed:
            assert matching_folders(f"{tmp_path}/sets/*/*", 30) == expected
        failures += failed
    assert {call for call, _ in failures} == {"stat", "scandir"}


def test_a_folder_that_never_let_us_in_is_refused_soon(root, recipe, monkeypatch):
    monkeypatch.setattr(folder, "BRIEF_RETRY_S", 0.02)
    with failing(root, errno.EACCES), pytest.raises(CotrainError, match=r"after 0 s.*Check the permissions"):
        CotrainStream(recipe())


@pytest.mark.parametrize("file_of", [table_of, video_of])
def test_check_blames_no_episode(root, recipe, file_of):
    mixture = load_mixture(recipe(0.02))
    CotrainStream(mixture)
    with failing(file_of(root, 2), errno.EIO, lambda call, _: call == "read"):
        report = check(mixture, deep=True, workers=1)
    assert [(one.code, one.episodes) for one in report.findings if one.severity == "error"] == [("outage", ())]
    assert not any(report.bad_episodes().values())
