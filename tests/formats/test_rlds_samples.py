"""Datasets that TensorFlow Datasets itself wrote."""

import io
import zlib

import numpy as np
import pytest
from PIL import Image

from cotrain import CotrainError
from cotrain.formats.detect import open_dataset
from tests.formats.rlds_reference import read_shards
from tests.formats.test_rlds import as_rgb

DROID, ENCODINGS = "sources/rlds_droid_like/droid_like/1.0.0", "sources/rlds_encodings/encodings/1.0.0"


def painted_numbers(pictures):
    """[T, H, W, 3] to [T, 3]: episode, camera and frame."""
    height, width = pictures.shape[1:3]
    bits = pictures[:, height // 8, (np.arange(16) * 2 + 1) * width // 32].mean(axis=-1) > 127
    number = bits @ (1 << np.arange(15, -1, -1))
    return np.stack([number >> 12, number >> 10 & 3, number & 1023], axis=1)


def expected_numbers(name, lists):
    key = f"steps/{name.replace('.', '/')}"
    if name.endswith(("depth", "depth16")):
        pixels = np.array([np.asarray(Image.open(io.BytesIO(one))) for one in lists[key]])
        return pixels if name.endswith("16") else pixels.view("<f4")
    if name.endswith("bytes64"):
        return np.frombuffer(b"".join(lists[key]), "<f8")
    if name.endswith("zlib32"):
        return np.frombuffer(b"".join(map(zlib.decompress, lists[key])), "<f4")
    if name.endswith("dynamic"):
        return np.frombuffer(b"".join(lists[f"{key}/value"]), "<f4")
    return np.array(lists.get(key, lists.get(f"{key}/ragged_flat_values")))


@pytest.mark.parametrize(
    ("folder", "options", "painted", "counts"),
    [
        (DROID, {}, [4, 0, 3, 1, 2], (3, 15)),
        (ENCODINGS, {"split": "all", "widths": {"observation.ragged": 2, "observation.dynamic": 4}}, None, (4, 17)),
    ],
)
def test_all_that_is_read_equals_an_independent_read(shared, folder, options, painted, counts):
    dataset = open_dataset(str(shared / folder), fps=15, options=options)
    schema, episodes = dataset.schema, read_shards(sorted((shared / folder).glob("*.tfrecord-*")))
    cameras = [schema.cameras[name] for name in schema.colour_cameras]
    reader = dataset.reader(cameras=cameras, texts=[schema.texts["language_instruction"]])
    assert (len(cameras), len(schema.columns)) == counts
    assert reader.index.lengths.tolist() == [len(lists["steps/is_first"]) for lists in episodes]
    for episode, lists in enumerate(episodes):
        length, number = len(lists["steps/is_first"]), painted[episode] if painted else lists["episode_id"][0]
        for name, values in reader.numbers(episode, list(schema.columns), 0, length).items():
            np.testing.assert_array_equal(values[~np.isnan(values)], expected_numbers(name, lists).reshape(-1), name)
        for name, texts in dataset.format.table(episode, [], list(set(schema.texts.values()))).texts.items():
            stored = lists.get(f"steps/{name.replace('.', '/')}") or lists[name.replace(".", "/")] * length
            if name == "observation.instruction":
                stored = [bytes(row).rstrip(b"\0") for row in np.reshape(stored, (length, -1)).tolist()]
            assert texts == [text.decode() for text in stored]
        for camera in cameras:
            clip = reader.track(episode, camera).read(np.arange(length)).clip
            pictures = as_rgb(clip)
            assert painted_numbers(pictures)[:, ::2].tolist() == [[number, row] for row in range(length)]
            left, right = pictures[:, clip.height * 3 // 8, [1, -2]].mean(axis=0)
            np.testing.assert_allclose([left, right], [[255, 0, 0], [0, 0, 255]], atol=3)


def test_the_droid_embodiment_takes_the_joints_and_places_the_cameras(shared, small_data):
    embodiment = {"extends": "oxe_droid", "normalize": "none"}
    data = small_data({"path": shared / DROID, "fps": 15, "embodiment": embodiment}, video={"height": 96, "width": 192})
    [dataset] = data.stream.mixture.datasets
    assert [piece.column for [piece] in dataset.robot.action.values()] == [
        "action_dict.joint_position",
        "action_dict.gripper_position",
    ]
    batch = data.sample(0, 2, 7)
    images, rows = batch["images"][0].numpy(), batch["frame_index"][0].tolist()
    height, width = images.shape[1] // 2, images.shape[2] // 2
    for camera, view in enumerate([images[:, height:, :width], images[:, height:, width:], images[:, :height]]):
        assert painted_numbers(view).tolist() == [[3, camera, row] for row in rows]
    np.testing.assert_allclose(batch["state"][0, 0, :8], [*(3007 + np.arange(7) / 100), 3007])


def test_droids_failures_can_be_left_out(shared, small_data):
    where = {"episode_metadata.file_path": {"contains": "success"}}
    data = small_data({"path": shared / DROID, "fps": 15, "embodiment": "oxe_droid", "where": where})
    assert data.stream.mixture.datasets[0].index.ids.tolist() == [0, 1, 2, 3]


def test_an_unfinished_build_is_refused(shared):
    with pytest.raises(CotrainError, match="build was never finished"):
        open_dataset(str(shared / "sources/rlds_unfinished/lerobot_pusht/1.0.0"))
