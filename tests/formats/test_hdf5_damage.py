"""Files that name other files, are damaged, or are past a limit."""

import errno
import os
import sys
import zlib

import h5py
import numpy as np
import psutil
import pytest

from cotrain import CotrainError
from cotrain.errors import DataFault, Outage
from cotrain.formats.detect import open_dataset
from cotrain.formats.hdf5 import sandbox as isolation
from cotrain.storage.local import Folder
from tests.formats.hdf5_files import encoded, film, numbers, padded, ragged, write_episode, write_hdf5
from tests.painted import painted_dataset

CAMERA = "observations/images/top"
STATE = numbers(0, 8, 14)


def episode(folder, number=0, **changes):
    arrays = {CAMERA: film(number, 8), "observations/qpos": STATE, "action": STATE, **changes}
    return write_hdf5(folder / f"episode_{number}.hdf5", arrays, {"/": {"instruction": "wipe the table"}})


def read_all(path, number=0):
    dataset = open_dataset(str(path), fps=50)
    reader = dataset.reader(columns=list(dataset.schema.columns))
    camera = next(iter(dataset.schema.cameras.values()))
    return reader.track(number, camera).read(np.arange(max(1, reader.index.lengths[number])))


def link_out(file, other):
    file["action"] = h5py.ExternalLink(str(other), "action")


def link_out_by_a_soft_link(file, other):
    file["hidden"] = h5py.ExternalLink(str(other), "/")
    file["action"] = h5py.SoftLink("/hidden/action")


def store_outside(file, other):
    file.create_dataset("action", (8, 14), "f4", external=[(str(other), 0, 8 * 14 * 4)])


def make_virtual(file, other):
    layout = h5py.VirtualLayout((8, 14), "f8")
    layout[:] = h5py.VirtualSource(str(other), "action", (8, 14))
    file.create_virtual_dataset("action", layout)


@pytest.mark.parametrize("name_another", [link_out, link_out_by_a_soft_link, store_outside, make_virtual])
def test_a_file_that_names_another_is_refused(name_another, tmp_path):
    other = episode(tmp_path / "outside")
    with h5py.File(episode(tmp_path / "data", 1), "r+") as file:
        del file["action"]
        name_another(file, other)
    with pytest.raises(CotrainError, match=r"episode_1.hdf5: '\w+' .*other file.*copy the data into it"):
        read_all(tmp_path / "data")
    episode(tmp_path / "data", 0)
    with pytest.raises(DataFault, match="copy the data into it"):
        read_all(tmp_path / "data", 1)


def test_a_link_within_the_file_is_followed_unless_it_goes_round(tmp_path):
    with h5py.File(path := episode(tmp_path), "r+") as file:
        file.move(CAMERA, "frames")
        file[CAMERA] = h5py.SoftLink("/frames")
    assert len(read_all(tmp_path).clip) == 8
    with h5py.File(path, "r+") as file:
        file["round"] = h5py.SoftLink("round")
    with pytest.raises(CotrainError, match="go round in a circle"):
        read_all(tmp_path)


def cut_jpeg():
    contents = encoded(film(1, 8))
    return padded([*contents[:-1], contents[-1][:-40]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({CAMERA: {"shape": (8, 32, 32, 3), "dtype": "u1", "chunks": (1, 32, 32, 3)}}, "row 0 of .* was never written"),
        ({CAMERA: {"shape": (8, 32, 32, 3), "dtype": "u1"}}, "not all of it was written"),
        ({CAMERA: {"shape": (8, 30_000, 30_000, 3), "dtype": "u1", "chunks": True}}, "limit of 128 MiB"),
        ({CAMERA: film(1, 5)}, "has 5 frames for the episode's 8 rows"),
        ({CAMERA: film(1, 8).astype("f4")}, "holds no uint8 or encoded pictures"),
        ({CAMERA: cut_jpeg()}, "JPEG that is cut short in row 7"),
        ({CAMERA: ragged([b"nothing"] * 8)}, "row 0: the picture cannot be decoded"),
        ({"action": STATE[:7]}, "'action' has 7 rows, where the episode has 8"),
        ({"action": np.array([b"text"] * 8)}, "'action' holds no numbers"),
        ({"observations/qpos": {"shape": (10**12, 14), "dtype": "f4", "chunks": True}}, "not all of it was written"),
        ({"observations/qpos": {"data": np.zeros(1_000_001, "u1"), "compression": "gzip"}}, "limit of 1,000,000"),
    ],
)
def test_a_bad_episode_is_a_fault_of_its_own(changes, message, tmp_path):
    episode(tmp_path, 0), episode(tmp_path, 1, **changes), episode(tmp_path, 2)
    assert read_all(tmp_path, 2).real.all()
    with pytest.raises(DataFault, match=f"episode_1.hdf5.*{message}"):
        read_all(tmp_path, 1)


@pytest.mark.parametrize("stored", [zlib.compress(bytes(10**7)), zlib.compress(bytes(3072))[:-4], b"noise"], ids=len)
def test_a_chunk_that_inflates_to_another_size_is_a_fault(stored, tmp_path):
    pictures = {"data": film(0, 8), "chunks": (1, 32, 32, 3), "compression": "gzip"}
    with h5py.File(episode(tmp_path, **{CAMERA: pictures}), "r+") as file:
        file[CAMERA].id.write_direct_chunk((5, 0, 0, 0), stored)
    with pytest.raises(DataFault, match="damaged chunk at row 5"):
        read_all(tmp_path)


def test_a_camera_that_is_one_frame_short_is_masked(tmp_path):
    episode(tmp_path, **{CAMERA: film(0, 7)})
    frames = read_all(tmp_path)
    assert (frames.real.tolist(), frames.clip.order[-2:].tolist()) == ([True] * 7 + [False], [6, 6])
    assert "one frame short" in frames.adjustment


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[: len(content) // 2], "cut or corrupt"),
        (lambda content: b"", "the file is empty"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_is_no_whole_file_is_named(damage, message, tmp_path):
    path = episode(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CotrainError, match=f"episode_0.hdf5.*{message}"):
        read_all(tmp_path)


def test_a_heap_that_the_library_would_walk_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "STALL_CPU_S", 0.5)
    content = bytearray((path := episode(tmp_path)).read_bytes())
    first_object = content.index(b"GCOL") + 16
    content[first_object : first_object + 16] = bytes(16)
    path.write_bytes(content)
    with pytest.raises(CotrainError, match="cut or corrupt"):
        read_all(tmp_path)


def test_a_text_that_claims_gigabytes(tmp_path):
    content = bytearray((path := episode(tmp_path)).read_bytes())
    length = content.index(len("wipe the table").to_bytes(4, "little") + content.index(b"GCOL").to_bytes(8, "little"))
    content[length + 3] = 0xF0
    path.write_bytes(content)
    with pytest.raises(CotrainError, match=r"cut or corrupt .*memory"):
        read_all(tmp_path)


def test_changed_bytes_give_a_result_or_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "STALL_CPU_S", 0.5)
    pictures = {"data": ragged(encoded(film(0, 8)[:, :8, :8])), "chunks": (2,)}
    path = episode(tmp_path, **{CAMERA: pictures, "action": {"data": STATE, "compression": "gzip"}})
    sound, rng, refused = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0), 0
    for _ in range(30):
        content = sound.copy()
        content[rng.choice(np.flatnonzero(sound), 12)] = rng.integers(0, 256, 12)
        path.write_bytes(content.tobytes())
        try:
            read_all(tmp_path)
        except CotrainError as error:
            assert not isinstance(error, Outage)
            refused += 1
    assert refused > 5


def test_a_killed_process_is_replaced_and_no_file_is_blamed(tmp_path):
    episode(tmp_path)
    read_all(tmp_path)
    running = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    libraries = [child for child in running if "sandbox_process.py" in " ".join(child.cmdline())]
    assert libraries
    for child in libraries:
        child.kill()
    assert read_all(tmp_path).real.all()


def test_failing_storage_is_an_outage_and_no_fault(tmp_path, monkeypatch):
    episode(tmp_path)
    track = open_dataset(str(tmp_path), retry_seconds=0, fps=50).reader().track(0, CAMERA)
    connect = Folder.connect

    class Failing:
        def __init__(self, content):
            self.seek, self.close = content.seek, content.close

        def read(self, count):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch, pytest.raises(Outage, match="may well be sound"):
        patch.setattr(Folder, "connect", lambda self, name: Failing(connect(self, name)))
        track.read(np.arange(8))
    assert track.read(np.arange(8)).real.all()


def test_without_h5py_the_extra_is_named_and_other_formats_work(tmp_path, monkeypatch):
    write_episode(tmp_path / "arrays/episode_0.hdf5", {"top": film(0, 8)}, STATE, STATE)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(CotrainError, match=r"pip install 'cotrain\[hdf5\]'"):
        open_dataset(str(tmp_path / "arrays"), fps=50)
    assert open_dataset(str(painted_dataset(tmp_path / "tables", (8,)))).schema.cameras
