"""Formats of a user's own: registering one, checking it, and what is said of a folder that none knows."""

import json
from pathlib import Path

import numpy as np
import pytest

from cotrain import CotrainError
from cotrain.formats import DataFault, Listing, Table, check_format, detect, register_format
from cotrain.formats.detect import detect_format, open_format
from cotrain.storage.local import Folder
from tests.formats.clip_files import write_files
from tests.painted import paint
from tests.takes_format import Takes, write_take


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(detect, "_REGISTERED", {})
    detect._register_installed.cache_clear()
    yield
    detect._register_installed.cache_clear()


@pytest.fixture(scope="module")
def takes(tmp_path_factory):
    root = tmp_path_factory.mktemp("takes")
    for number in (3, 8):
        write_take(root, number, [paint(row, number, 0) for row in range(10)])
    return root


def install(folder, monkeypatch, address):
    metadata = {
        "METADATA": "Name: takes-reader\nVersion: 1",
        "entry_points.txt": f"[cotrain.formats]\nmine = {address}",
    }
    write_files(folder / "takes_reader-1.dist-info", metadata)
    monkeypatch.syspath_prepend(folder)


def test_an_installed_package_offers_its_format(takes, tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "tests.takes_format:Takes")
    assert type(open_format(str(takes))) is type(open_format(str(takes), format="mine")) is Takes


@pytest.mark.parametrize(
    ("address", "message"), [("absent:Takes", "cannot be loaded.*uninstall takes-reader"), ("json:loads", "subclass")]
)
def test_a_broken_package_is_named(takes, tmp_path, monkeypatch, address, message):
    install(tmp_path, monkeypatch, address)
    with pytest.raises(CotrainError, match=f"'mine'.*{message}"):
        open_format(str(takes))


def test_a_name_is_taken_once_and_a_format_needs_a_marker():
    for _ in range(2):
        register_format("takes")(Takes)
    for name in ("takes", "lerobot"):
        with pytest.raises(CotrainError, match="is already"):
            register_format(name)(Careful)
    with pytest.raises(CotrainError, match="no `marker`"):
        register_format("bare")(type("Bare", (Takes,), {"marker": ""}))
    with pytest.raises(CotrainError, match="no tuple"):
        register_format("listed")(type("Listed", (Takes,), {"suffixes": [".npz"]}))


def test_a_plug_in_takes_a_file_of_an_unread_kind_and_leaves_what_it_does_not_recognise(tmp_path):
    mine = register_format("mine")(type("Mine", (Takes,), {"suffixes": (".mcap", ".csv")}))
    storage = Folder(str(write_files(tmp_path, {"a.mcap": b"x", "l.csv": "video"})), 0)
    assert (detect_format(storage, "a.mcap"), detect_format(storage, "l.csv").__name__) == (mine, "Videos")


def test_a_reader_that_cannot_be_given_a_rate_is_told_how(takes):
    with pytest.raises(CotrainError, match="set `options_type`"):
        Takes(Folder(str(takes), 0)).frame_rate()


class Careful(Takes):
    def table(self, episode, columns, texts):
        take = self.storage.file(f"{episode}.json").read_with(json.load, ValueError)
        return Table(10, {"action": np.array(take["action"])}, {"task": [take["task"]] * 10})


class Unsorted(Careful):
    def episodes(self):
        return Listing([8, 3])


class Flat(Careful):
    def table(self, episode, columns, texts):
        return Table(10, {"action": np.zeros(10)}, {"task": ["wave"] * 10})


class OneText(Careful):
    def table(self, episode, columns, texts):
        return Table(4, {"action": np.zeros((4, 1))}, {"task": "wave"})


class Random(Careful):
    def table(self, episode, columns, texts):
        return Table(10, {"action": np.random.default_rng().random((10, 1))}, {"task": ["wave"] * 10})


class OneOff(Careful):
    def rows(self, episode, columns, rows, first_row):
        return super().rows(episode, columns, range(rows.start + 1, rows.stop + 1), first_row)


class TooLong(Careful):
    def table(self, episode, columns, texts):
        return Table(99, {"action": np.zeros((99, 1))}, {"task": ["wave"] * 99})


class Writing(Careful):
    def schema(self, episodes):
        Path(self.storage.location, "index.bin").touch()
        return super().schema(episodes)


class Unpicklable(Careful):
    def schema(self, episodes):
        self.choose = lambda: None
        return super().schema(episodes)


BREACHES = {
    Takes: "json cut, it raised JSONDecodeError",
    Unsorted: "must rise",
    Flat: "is [10], not [10, 1]",
    OneText: "a text for each row",
    Random: "must agree",
    OneOff: "rows() and table() differ",
    TooLong: f"camera top: {DataFault.__name__}",
    Writing: "wrote into the dataset",
    Unpicklable: "Pickling",
}


def test_a_careful_reader_conforms_and_its_dataset_is_left_alone(takes):
    before = {path: path.stat().st_mtime_ns for path in takes.iterdir()}
    register_format("careful")(Careful)
    check_format(takes)
    assert {path: path.stat().st_mtime_ns for path in takes.iterdir()} == before


@pytest.mark.parametrize("reader", BREACHES, ids=lambda reader: reader.__name__)
def test_the_check_names_the_broken_rule(takes, reader):
    register_format("mine")(reader)
    with pytest.raises(CotrainError) as caught:
        check_format(takes)
    assert BREACHES[reader] in str(caught.value)


UNKNOWN = {
    "Zarr 2": ({".zgroup": "{}", "data/action/.zarray": "{}", "data/action/0.0": b"x"}, "this is Zarr"),
    "Zarr 3": ({"episode_0/zarr.json": "{}"}, "this is Zarr"),
    "Zarr in a zip": ({"cup.zarr.zip": b"PK"}, "known format"),
    "Zarr beside videos": ({"replay_buffer.zarr/data/action/0.0": b"x", "videos/0/0.mp4": 0}, "this is Zarr"),
    "MCAP beside videos": ({"0/episode.MCAP": b"x", "0/top.mp4": 0, "0/metadata.json": {"n": 1}}, "this is MCAP"),
    "arrays": ({"0.npy": b"x"}, r"no meta/info\.json \(lerobot\); .*\(rlds\); .*\(hdf5\); .*\(videos\)"),
    "arrays beside videos": ({"0.npy": b"x", "0.mp4": 0}, "set `format: videos`"),
}


@pytest.mark.parametrize("kind", UNKNOWN)
def test_an_unknown_folder_is_told_why(tmp_path, kind):
    files, message = UNKNOWN[kind]
    with pytest.raises(CotrainError, match=message):
        open_format(str(write_files(tmp_path, files)))


def test_one_file_of_an_unread_format_is_named(tmp_path):
    with pytest.raises(CotrainError, match="this is MCAP"):
        open_format(str(write_files(tmp_path, {"run.mcap": b"x"}) / "run.mcap"))
