import ast
import json
import zipfile
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from imagecodecs.numcodecs import Jpegxl, register_codecs

from cotrain import CotrainError, CotrainStream
from cotrain.formats import DataFault, check_format, replay_buffer
from tests.painted import paint, read_paint

LENGTHS = (20, 31)
FRAMES = np.array([paint(row, episode, 0) for episode, length in enumerate(LENGTHS) for row in range(length)])
NUMBERS = np.arange(sum(LENGTHS) * 3, dtype=np.float32).reshape(-1, 3) / 100
RAW = {"state": ["state"], "action": ["action"], "normalize": "none"}


def write_buffer(path, version=2, pictures=FRAMES, arrays=None, camera="img", **options):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    group.create_array("meta/episode_ends", data=np.cumsum(LENGTHS))
    group.create_array(f"data/{camera}", data=pictures, **{"chunks": (7, *pictures.shape[1:]), **options})
    for name, values in (arrays or {"state": NUMBERS, "action": -NUMBERS}).items():
        group.create_array(f"data/{name}", data=values, chunks=(16, *values.shape[1:]))
    return path


def zipped(folder, inside=""):
    with zipfile.ZipFile(path := folder.with_name(f"{folder.name}.zip"), "w") as archive:
        for file in filter(Path.is_file, folder.rglob("*")):
            archive.write(file, inside + file.relative_to(folder).as_posix())
    return path


def assert_right(stream):
    batch = stream.sample(0, 1, 4)
    assert read_paint(batch["images"][0].numpy())[:, :2].tolist() == [[row, 1] for row in range(4, 17, 3)]
    assert batch["action"][0, :, :3].tolist() == (-NUMBERS[24:36]).tolist()
    assert batch["state"][0, :, :3].tolist() == NUMBERS[[24, 30]].tolist()


KINDS = {
    "Zarr 2": lambda path: write_buffer(path),
    "Zarr 3 in shards": lambda path: write_buffer(path, 3, shards=(14, *FRAMES.shape[1:])),
    "floats to 255": lambda path: write_buffer(path, pictures=FRAMES.astype(np.float32)),
    "floats to 1, colours first": lambda path: write_buffer(path, pictures=FRAMES.transpose(0, 3, 1, 2) / 255),
    "a zip": lambda path: zipped(write_buffer(path)),
    "a zip of the folder": lambda path: zipped(write_buffer(path), "pusht/buffer.zarr/"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_pictures_and_numbers(tmp_path, small_recipe, kind):
    path = KINDS[kind](tmp_path / "buffer.zarr")
    assert_right(CotrainStream(small_recipe({"path": path, "fps": 10, "embodiment": RAW})))
    check_format(path, fps=10)


@pytest.mark.parametrize("name", ["buffer.zarr", "buffer.zarr.zip"])
def test_from_a_bucket_with_a_worker(tmp_path, small_recipe, s3, name):
    zipped(write_buffer(tmp_path / "data/buffer.zarr"))
    entry = {"path": f"{s3.upload(tmp_path / 'data')}/{name}", "fps": 10, "embodiment": RAW}
    with CotrainStream(small_recipe(entry, num_workers=1)) as stream:
        assert_right(stream)
        assert next(stream)["images"].equal(stream.sample_at([0])["images"])


def test_a_umi_zip_takes_its_actions_from_later_states(tmp_path, small_recipe):
    register_codecs(["imagecodecs_jpegxl"], verbose=False)
    arrays = {
        "robot0_eef_pos": NUMBERS**2,
        "robot0_eef_rot_axis_angle": 0 * NUMBERS,
        "robot0_gripper_width": NUMBERS[:, :1],
    }
    options = {"chunks": (1, *FRAMES.shape[1:]), "compressors": Jpegxl(level=99, numthreads=1)}
    path = zipped(write_buffer(tmp_path / "cup.zarr", arrays=arrays, camera="camera0_rgb", **options))
    stream = CotrainStream(
        small_recipe({"path": path, "fps": 60, "embodiment": {"extends": "umi", "normalize": "none"}})
    )
    batch = stream.sample(0, 1, 4)
    assert read_paint(batch["images"][0].numpy())[:, 0].tolist() == list(range(4, 17, 3))
    np.testing.assert_allclose(batch["action"][0, :6, :3], NUMBERS[25:31] ** 2 - NUMBERS[24] ** 2, atol=1e-6)


@pytest.mark.parametrize("array", ["meta/episode_ends", "data/state"])
@pytest.mark.parametrize("keys", [{"filters": [{"id": "pickle"}]}, {"compressor": {"id": "pickle"}}])
def test_nothing_is_unpickled(tmp_path, small_recipe, monkeypatch, array, keys):
    metadata = write_buffer(tmp_path) / array / ".zarray"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | keys))
    monkeypatch.setattr(numcodecs.Pickle, "decode", lambda *_: pytest.fail("it unpickled"))
    with pytest.raises(CotrainError, match="codec pickle"):
        CotrainStream(small_recipe({"path": tmp_path, "fps": 10}))


@pytest.mark.parametrize(
    ("damage", "phrase"), [(Path.unlink, "missing"), (lambda path: path.write_bytes(b"x" * 40), "corrupt")]
)
def test_a_bad_chunk_of_pictures_is_a_fault(tmp_path, small_recipe, damage, phrase):
    damage(write_buffer(tmp_path) / "data/img/4.0.0.0")
    stream = CotrainStream(small_recipe({"path": tmp_path, "fps": 10}))
    with pytest.raises(DataFault, match=phrase):
        stream.sample(0, 1, 4)


def test_it_uses_only_the_public_protocol():
    nodes = ast.walk(ast.parse(Path(replay_buffer.__file__).read_text(encoding="utf-8")))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and "cotrain" in node.module}
    assert modules == {"cotrain", "cotrain.formats"}
