"""Paths, links, and files that are missing or cut."""

import hashlib
import shutil

import av
import pytest

from cotrain import CotrainError
from tests.reading.editing import (
    FRONT,
    V3_EPISODES,
    V3_TABLE,
    contents,
    edit_info,
    encode,
    pictures,
    shared_video_path,
    table_path,
    video_path,
)
from tests.reading.expecting import assert_episodes


def test_templates_with_other_names(v2, load):
    for episode in range(3):
        for old, new in (
            (table_path(v2, episode), f"tables/{episode // 2}/run {episode}.pq"),
            (video_path(v2, episode), f"clips/{episode:04d}-{FRONT}.mp4"),
        ):
            (v2 / new).parent.mkdir(parents=True, exist_ok=True)
            old.rename(v2 / new)
    templates = {"data_path": "./tables/{chunk_id}/run {ep_idx}.pq", "video_path": "clips/{episode:04}-{camera}.mp4"}
    edit_info(v2, chunks_size=2, **templates)
    assert_episodes(load(v2), [0, 1, 2])


def test_stray_files_and_second_copies_are_ignored(v2, v3, load):
    shutil.copy(table_path(v2, 2), table_path(v2, 0).with_name("episode_000000 (1).parquet"))
    shutil.copy(table_path(v2, 2), table_path(v2, 3))
    shutil.copy(table_path(v2, 2), (v3 / V3_TABLE).with_name("episode_000000.parquet"))
    for name in ("._file-000.parquet", "file-000.parquet.bak", "file-000 copy.parquet", ".DS_Store"):
        (v3 / V3_EPISODES).with_name(name).write_bytes(b"stray")
    for root in (v2, v3):
        data = load(root)
        assert_episodes(data, [0, 1, 2])
        assert set(data.sample_at(range(20))["episode_index"].tolist()) == {0, 1, 2}


@pytest.mark.parametrize("name", ["mes données [1]", "100%d #2?a=b", "a:b {c}", "机器人"])
def test_any_folder_name(v3, load, name):
    assert_episodes(load(v3.rename(v3.with_name(name))))


def test_links_as_in_a_hub_cache(v3, load, tmp_path):
    for path in [path for path in v3.rglob("*") if path.is_file()]:
        path.symlink_to(path.rename(tmp_path / hashlib.sha1(path.read_bytes()).hexdigest()))
    assert_episodes(load(v3))


def test_nothing_is_written_into_a_dataset(v2, v3, small_data):
    # Permissions do not bind root, so compare what is there.
    before = [(contents(root), [path.stat().st_mtime_ns for path in sorted(root.rglob("*"))]) for root in (v2, v3)]
    small_data(v2, v3).sample_at(range(8))
    after = [(contents(root), [path.stat().st_mtime_ns for path in sorted(root.rglob("*"))]) for root in (v2, v3)]
    assert after == before


@pytest.mark.parametrize(("keep", "cause"), [(None, "missing"), (0, "empty"), (0.5, "cut")])
@pytest.mark.parametrize("path_of", [table_path, video_path])
def test_one_bad_file_is_a_fault_of_its_episode_alone(v2, load, path_of, keep, cause):
    path = path_of(v2, 0)
    if keep is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * keep)])
    data = load(v2)
    assert_episodes(data, [1, 2])
    with pytest.raises(CotrainError, match=f"{path.name}: the file is {cause}"):
        data.sample(0, 0, 0)


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_a_cut_shared_video_keeps_the_episodes_before_the_cut(v3, load, codec):
    frames = [picture for episode in range(3) for picture in pictures(episode, 20)]
    path = shared_video_path(v3)
    encode(path, frames, codec=codec, muxer={"movflags": "faststart"}, options={"b": "400k"})
    with av.open(str(path)) as container:
        cut = [packet.pos for packet in container.demux(video=0)][46] + 3
    path.write_bytes(path.read_bytes()[:cut])
    data = load(v3)
    assert_episodes(data, [0, 1])
    with pytest.raises(CotrainError, match="the file is cut"):
        data.sample(0, 2, 7)
