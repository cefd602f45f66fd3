"""The copy of a dataset's numbers saves reading tables, within its limit, and never changes a number."""

import os
import shutil
from dataclasses import replace

import pytest

from cotrain import CotrainError
from tests import takes_format
from tests.painted import paint
from tests.reading.editing import V3_TABLE
from tests.reading.expecting import assert_episodes, assert_window


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/numbers-1"


def test_set_up_fills_it_so_that_windows_need_no_table(v3, load, folder):
    assert_window(data := load(v3), 0, 0)
    (v3 / V3_TABLE).unlink()
    assert_episodes(data)


@pytest.mark.parametrize(
    "spoil",
    [lambda content: content[:500], lambda content: content[40:], lambda content: content.replace(b"\x40", b"\x41")],
    ids=["cut", "shifted", "flipped"],
)
def test_damaged_rows_are_read_from_the_table(v3, load, folder, spoil):
    data = load(v3)
    for file in folder.iterdir():
        file.write_bytes(spoil(file.read_bytes()))
    assert_episodes(data)


def test_a_machine_that_did_not_index_fills_it_as_it_reads(v3, load, folder):
    load(v3)
    shutil.rmtree(folder)
    assert_episodes(data := load(v3))
    assert_window(data, 0, 0)  # which compares a cached window with its table
    (v3 / V3_TABLE).unlink()
    assert_episodes(data)


def test_it_stays_within_its_limit_and_gives_up_only_unused_files(v2, v3, load, folder, monkeypatch):
    monkeypatch.setenv("COTRAIN_NUMBER_CACHE_GB", "5e-6")  # a dataset's two columns take 4,800 bytes
    load(v2)
    first = set(folder.iterdir())
    assert_episodes(load(v3))
    assert set(folder.iterdir()) == first
    for file in first:
        os.utime(file, (0, 0))
    assert_episodes(load(v3))
    assert len(set(folder.iterdir()) - first) == len(list(folder.iterdir())) == 2


def test_an_edit_to_a_formats_code_is_noticed(tmp_path, small_data, folder, monkeypatch):
    (root := tmp_path / "takes").mkdir()
    takes_format.write_take(root, 0, [paint(row, 0, 0) for row in range(20)])
    monkeypatch.setattr(takes_format.Takes, "table_name", lambda _, episode: f"{episode}.json")
    small_data(root).sample()
    table = takes_format.Takes.table

    def doubled(*arguments):
        read = table(*arguments)
        return replace(read, numbers={name: 2 * values for name, values in read.numbers.items()})

    monkeypatch.setattr(takes_format.Takes, "table", doubled)
    with pytest.raises(CotrainError, match="Raise the format's `version`"):
        small_data(root).sample()
