"""Past each limit comes a refusal that names it, and no large allocation."""

import os
import struct
import tracemalloc
import zlib

import pytest

from cotrain import CotrainError, limits
from cotrain.recipe.loading import load_mixture
from tests.reading.editing import (
    FRONT,
    edit_info,
    edit_tables,
    encode,
    pictures,
    table_path,
    video_path,
    write_lines,
)
from tests.reading.expecting import assert_episodes

LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{at + 1}: &a{at + 1} [{f'*a{at}, ' * 9}]\n" for at in range(12))
RECIPES = {
    "size": "#" * (limits.RECIPE_BYTES + 1),
    "nesting": "seed: " + "[" * 500,
    "aliases": LAUGHS,
    "an alias inside itself": "seed: &a [*a]",
    "nesting through aliases": "a0: &a0 []\n" + "".join(f"a{at + 1}: &a{at + 1} [*a{at}]\n" for at in range(40)),
    "window": f"window: {{blocks: {limits.WINDOW_STEPS}}}",
    "batch": "batch_size: 100000",
}


@pytest.mark.parametrize("kind", RECIPES)
def test_recipes(tmp_path, kind):
    (path := tmp_path / "mix.yaml").write_text("datasets: [a]\n" + RECIPES[kind])
    tracemalloc.start()
    try:
        with pytest.raises(CotrainError, match=r"mix\.yaml: .* the limit of"):
            load_mixture(path)
        assert tracemalloc.get_traced_memory()[1] < 8 * limits.MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"video": {"width": 10**9}}, f"video.width: .*{limits.CANVAS_SIDE}"),
        ({"max_state_dim": 10**9}, f"max_state_dim: .*{limits.VECTOR_WIDTH}"),
        ({"batches_per_epoch": 10**19}, f"batches_per_epoch: .*{limits.EPOCH_BATCHES}"),
        ({"passes_per_epoch": 1e300}, f"passes_per_epoch: .*{limits.EPOCH_PASSES}"),
    ],
)
def test_shapes(keys, message):
    with pytest.raises(CotrainError, match=message):
        load_mixture({"datasets": ["a"], **keys})


@pytest.mark.parametrize(
    ("version", "name", "limit"),
    [
        ("v2", "info.json", limits.JSON_BYTES),
        ("v2", "episodes.jsonl", limits.LISTING_BYTES),
        ("v3", "tasks.parquet", limits.LISTING_BYTES),
        ("v3", "episodes/chunk-000/file-000.parquet", limits.LISTING_BYTES),
    ],
)
def test_metadata_size(request, load, version, name, limit):
    root = request.getfixturevalue(version)
    os.truncate(root / "meta" / name, limit + 1)  # sparse
    with pytest.raises(CotrainError, match=f"{name}: .*limit of {limit >> 20} MiB"):
        load(root)


def test_line_length(v2, load, monkeypatch):
    monkeypatch.setattr(limits, "JSON_BYTES", limits.MIB)
    write_lines(v2 / "meta/tasks.jsonl", [{"task_index": 0, "task": "a" * limits.MIB}])
    with pytest.raises(CotrainError, match=r"tasks\.jsonl, line 1: .*limit of 1 MiB"):
        load(v2)


def test_path_length(v2, load):
    edit_info(v2, data_path="a/" * limits.PATH_CHARACTERS + "{episode_index}")
    with pytest.raises(CotrainError, match=f"data_path .*limit of {limits.PATH_CHARACTERS}"):
        load(v2)


def test_an_absurd_declared_length_allocates_nothing(v2, load):
    write_lines(v2 / "meta/episodes.jsonl", [{"episode_index": at, "length": 10**17} for at in range(3)])
    table_path(v2, 2).unlink()
    data = load(v2)
    assert_episodes(data)
    tracemalloc.start()
    try:
        assert set(data.sample_at(range(4))["episode_index"].tolist()) <= {0, 1}
        assert tracemalloc.get_traced_memory()[1] < 32 * limits.MIB
    finally:
        tracemalloc.stop()


def test_episode_rows(v2, load, monkeypatch):
    monkeypatch.setattr(limits, "EPISODE_ROWS", 19)
    with pytest.raises(CotrainError, match=r"episode_000000\.parquet: .*limit of 19"):
        load(v2)


def test_column_width(v2, load, monkeypatch):
    monkeypatch.setattr(limits, "COLUMN_WIDTH", 3)
    with pytest.raises(CotrainError, match=r"no column 'observation\.state'"):
        load(v2)


def test_video_frame_size(v2, load, monkeypatch):
    monkeypatch.setattr(limits, "FRAME_PIXELS", 1000)
    encode(video_path(v2, 1), pictures(1, 20, height=48, width=64))
    with pytest.raises(CotrainError, match="48×64 are past the limit"):
        load(v2).sample(0, 1, 0)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 60_000])
def test_picture_size(v2, load, side):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT"]
    body = b"".join(struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    edit_tables(v2, {FRONT: [b"\x89PNG\r\n\x1a\n" + body] * 20})
    edit_info(v2, {FRONT: {"dtype": "image"}})
    with pytest.raises(CotrainError, match="limit of"):
        load(v2)


def test_the_frames_of_one_read(v2, load, monkeypatch):
    monkeypatch.setattr(limits, "CLIP_BYTES", 3000)
    with pytest.raises(CotrainError, match="5 frames of this size are past the limit"):
        load(v2).sample(0, 0, 0)
