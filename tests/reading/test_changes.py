"""A file that changes under a run is named before anything from it is used."""

import os
import shutil
import threading

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from cotrain.formats import DataFault
from cotrain.formats.detect import open_dataset
from cotrain.storage import base as file
from cotrain.storage.base import Changed
from tests.reading.editing import V3_TABLE, edit_table, table_path, video_path
from tests.reading.expecting import assert_episodes, assert_window


@pytest.fixture(autouse=True)
def brief_settling(monkeypatch):
    monkeypatch.setattr(file, "_SETTLING_S", 0.05)


@pytest.mark.parametrize("episode", [1, 2])
def test_an_episode_deleted_from_a_shared_table(v3, load, episode):
    data = load(v3)
    pq.write_table(pq.read_table(v3 / V3_TABLE).filter(pc.field("episode_index") != 0), v3 / V3_TABLE)
    with pytest.raises(Changed, match=f"{V3_TABLE}: it has changed since set-up"):
        data.sample(0, episode, 0)


def test_cached_numbers_outlast_their_table(v2, load):
    assert_episodes(data := load(v2), [0])
    edit_table(table_path(v2, 1), {"action": [[100.0] * 4] * 20})
    assert_episodes(data)


def test_other_numbers_although_the_time_is_put_back(v2, load, monkeypatch):
    monkeypatch.setenv("COTRAIN_NUMBER_CACHE_GB", "0")
    data, status = load(v2), table_path(v2, 1).stat()
    edit_table(table_path(v2, 1), {"action": [[100.0] * 4] * 20})
    os.utime(table_path(v2, 1), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_episodes(data, [0, 2])
    with pytest.raises(Changed, match=table_path(v2, 1).name):
        data.sample(0, 1, 0)


def test_a_table_rewritten_with_the_same_rows_is_used(v3, load):
    data = load(v3)
    pq.write_table(pq.read_table(v3 / V3_TABLE), v3 / V3_TABLE, row_group_size=7)
    assert_episodes(data, [0, 1, 2])


@pytest.mark.parametrize("put", [shutil.copyfile, shutil.copy2, os.replace])
def test_another_video_in_its_place(v2, load, put):
    os.utime(video_path(v2, 2), (1e9, 1e9))
    data = load(v2)
    put(video_path(v2, 2), video_path(v2, 1))
    assert_episodes(data, [0])
    with pytest.raises(Changed, match=f"{video_path(v2, 1).name}: it has changed"):
        data.sample(0, 1, 0)


def test_new_permissions_and_links_change_nothing(v2, load, tmp_path):
    data = load(v2)
    for path in (table_path(v2, 1), video_path(v2, 1)):
        path.chmod(0o400)
        os.link(path, tmp_path / path.name)
    assert_episodes(data)


def test_a_missing_video_can_be_put_back(v2, load, tmp_path):
    away = video_path(v2, 1).rename(tmp_path / "away")
    data = load(v2)
    with pytest.raises(DataFault, match="missing"):
        data.sample(0, 1, 0)
    shutil.copyfile(away, video_path(v2, 1))
    assert_episodes(data)


def test_a_table_that_is_being_copied_over_is_not_called_cut(v2, load, monkeypatch):
    monkeypatch.setattr(file, "_SETTLING_S", 1)
    data, content = load(v2), table_path(v2, 1).read_bytes()
    table_path(v2, 1).write_bytes(content[:100])
    finishing = threading.Timer(0.2, table_path(v2, 1).write_bytes, [content])
    finishing.start()
    assert_window(data, 1, 2)
    finishing.join()


@pytest.mark.parametrize("spoil", [os.unlink, lambda path: os.truncate(path, 100)])
def test_a_table_lost_after_indexing_is_not_left_out_of_the_statistics(v2, spoil):
    reader = open_dataset(str(v2)).reader(columns=["action"])
    spoil(table_path(v2, 1))
    with pytest.raises(Changed, match=table_path(v2, 1).name):
        list(reader.whole_episodes(reader.index.ids, ["action"]))


def test_new_permissions_change_nothing_where_no_checksum_covers_a_table(v2, small_data, tmp_path):
    data = small_data({"path": v2, "embodiment": {"name": "video"}})
    for number, path in enumerate(path for path in v2.rglob("*") if path.is_file()):
        path.chmod(0o664)
        os.link(path, tmp_path / f"backup-{number}")
    assert data.sample(0, 1, 3)["frame_index"][0, 0] == 3
