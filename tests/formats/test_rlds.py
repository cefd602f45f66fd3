import io
import json
import pickle
import shutil
import zlib
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from cotrain.errors import CotrainError, DataFault, Outage
from cotrain.formats.detect import open_dataset, open_format
from cotrain.formats.reader import Dataset
from cotrain.formats.rlds.format import Rlds
from cotrain.render.canvas import Placement, paint_clip
from cotrain.samples.canvas_spec import Augmentation, Box
from cotrain.storage.base import Changed
from cotrain.storage.local import Folder
from cotrain.video.images import decode_jpegs
from tests.formats.rlds_writing import Encoded, Pictures, Ragged, example, framed, simple_episode, write_rlds
from tests.painted import RAW, paint, read_paint

SHARD = "painted-train.tfrecord-0000{}-of-00002"


def painted(number, length=16, picture_format="png"):
    rows = np.arange(length)
    frames = np.array([paint(row, number, 0) for row in rows], np.uint8).reshape(length, 24, 32, 3)
    state = np.stack([rows, np.full(length, number)], axis=1)
    return simple_episode(frames, state, state + 0.5, f"task {number}", picture_format)


@pytest.fixture
def root(tmp_path):
    return write_rlds(tmp_path / "1.0.0", [painted(number) for number in range(4)])


def indexed(root, **options):
    dataset = open_dataset(str(root), fps=10, options=options)
    schema = dataset.schema
    return dataset.reader(cameras=list(schema.cameras.values()), columns=["action"], texts=["language_instruction"])


def as_rgb(clip):
    if clip.yuv is None:
        return clip.pixels[clip.order].reshape(len(clip), clip.height, clip.width, 3)
    whole, pictures = Box(0, 0, clip.height, clip.width), np.empty((len(clip), clip.height, clip.width, 3), np.uint8)
    paint_clip(clip, Placement(whole, whole), Augmentation(), pictures)
    return pictures


def shown(reader, episode, rows, camera="observation.image"):
    return as_rgb(pickle.loads(pickle.dumps(reader.track(episode, camera))).read(np.array(rows)).clip)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_steps(episode, **features):
    return {**episode, "steps": episode["steps"] | features}


@pytest.mark.parametrize(("picture_format", "options"), [("png", {}), ("jpeg", {"index_pictures": False})])
def test_a_window_pairs_pictures_with_their_rows(tmp_path, small_data, picture_format, options):
    root = write_rlds(tmp_path / "data", [painted(number, 20, picture_format) for number in range(3)])
    data = small_data({"path": root, "fps": 10, "options": options, "embodiment": RAW})
    batch = data.sample(0, 2, 5)
    assert read_paint(batch["images"][0]).tolist() == [[row, 2, 0] for row in range(5, 18, 3)]
    assert batch["action"][0, :, :2].tolist() == [[row + 0.5, 2.5] for row in range(5, 17)]
    observation = {"observation": {"image": paint(5, 2, 0), "state": [5, 2]}, "language_instruction": "task 2"}
    served = data.processor().encode(observation)
    assert served["text"].tolist() == batch["text"].tolist()
    assert served["state"][0, 0].tolist() == batch["state"][0, 0].tolist()
    assert read_paint(served["images"][0]).tolist() == [[5, 2, 0]]


def test_every_encoding_of_numbers(tmp_path):
    rng = np.random.default_rng(0)
    plain = {
        "matrix": rng.normal(size=(3, 2, 2)).astype(np.float32),
        "negative": np.array([[-1, 2**40], [-(2**53), 127], [128, 0]]),
        "unsigned": np.array([2**63, 0, 300], np.uint64),
        "flag": np.array([True, False, True]),
        "slash/in_name": np.arange(3, dtype=np.int32),
    }
    doubles, depth = rng.normal(size=(3, 4)), rng.normal(size=(3, 8, 8, 1)).astype(np.float32)
    depth16 = rng.integers(2**16, size=(3, 8, 8, 1)).astype(np.uint16)
    varying = [np.ones((1, 2), np.int16), np.zeros((0, 0), np.int16), -np.ones((3, 1), np.int16)]
    episode = with_steps(
        painted(0, 3),
        **plain,
        rounded=doubles,
        exact=Encoded(list(doubles), "bytes"),
        deflated=Encoded(list(doubles), "zlib"),
        depth=Pictures(depth),
        depth16=Pictures(depth16),
        ragged=Ragged([[], [1.0, 2.0], [3.0]]),
        varying=Encoded(varying, "zlib", (-1, -1)),
    )
    nan = np.nan
    expected = plain | {"rounded": doubles.astype(np.float32), "exact": doubles, "deflated": doubles}
    expected |= {"depth": depth, "depth16": depth16, "ragged": [[nan, nan], [1, 2], [3, nan]]}
    expected |= {"varying": [[1, 1, nan], [nan] * 3, [-1] * 3]}
    root = write_rlds(tmp_path, [episode])
    reader = indexed(root, widths={"ragged": 2, "varying": 3})
    for name, values in reader.numbers(0, list(expected), 1, 3).items():
        np.testing.assert_array_equal(values, np.array(expected[name], np.float64).reshape(3, -1)[1:], name)
    assert reader.schema.colour_cameras == ["image"]
    assert (reader.schema.columns["matrix"].shape, reader.schema.columns["flag"].dtype) == ((2, 2), "bool")
    assert "The size of ragged, varying varies" in indexed(root).notes[0]
    with pytest.raises(DataFault, match="ragged has more than its width of 1"):
        indexed(root, widths={"ragged": 1}).numbers(0, ["ragged"], 0, 3)


def test_every_encoding_of_text(tmp_path):
    def spelt(codes):
        return np.array([[*codes, *[0] * (12 - len(codes))]] * 2, np.int32)

    episode = with_steps(
        painted(0, 2),
        language_instruction=["first", "später"],
        instruction=spelt("pousse é".encode()),
        wide_instruction=spelt([ord(letter) for letter in "推 é"]),
        several=Ragged([[], ["one", "two"]]),
    )
    dataset = open_dataset(str(write_rlds(tmp_path, [episode | {"episode_metadata": {"task": "whole"}}])), fps=10)
    assert dataset.format.table(0, [], list(dataset.schema.texts)).texts == {
        "language_instruction": ["first", "später"],
        "instruction": ["pousse é"] * 2,
        "wide_instruction": ["推 é"] * 2,
        "several": [None, "one"],
        "episode_metadata.task": ["whole"] * 2,
    }


def test_every_encoding_of_pictures_and_swapped_colours(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(4, 8, 12, 3)).astype(np.uint8)
    cameras = {
        "png": Pictures(frames),
        "plain": frames,
        **{how: Encoded(list(frames), how) for how in ("bytes", "zlib")},
    }
    root = write_rlds(tmp_path, [with_steps(painted(0, 4), observation=cameras)])
    for bgr, swapped in ((False, []), (["plain", "observation.png"], ["plain", "png"]), (True, cameras)):
        reader = indexed(root, bgr=bgr)
        for name in cameras:
            expected = frames[[0, 3, 3], ..., :: -1 if name in swapped else 1]
            np.testing.assert_array_equal(shown(reader, 0, [0, 3, 3], f"observation.{name}"), expected)


def test_a_dataset_in_the_manner_of_rt_1_needs_no_embodiment(tmp_path, small_data):
    steps = painted(0)["steps"]
    observation = {
        "image": steps["observation"]["image"],
        "robot_state": np.ones((16, 5), np.float32),
        "natural_language_embedding": np.ones((16, 512), np.float32),
        "natural_language_instruction": ["pick it"] * 16,
    }
    action = {"world_vector": np.ones((16, 3), np.float32), "open_gripper": np.ones(16, bool)}
    root = write_rlds(tmp_path / "data", [{"steps": {"observation": observation, "action": action}}])
    [dataset] = small_data({"path": root, "fps": 3}).stream.mixture.datasets
    assert (dataset.robot.embodiment.name, list(dataset.robot.state)) == ("painted", ["robot_state"])
    parts = {part.name: part.absolute for part in dataset.robot.embodiment.action}
    assert parts == {"open_gripper": True, "world_vector": False}
    assert dataset.index.texts_at(0, 15) == ("pick it",)


def test_both_releases_of_bridge_give_the_same_sample(tmp_path, small_data):
    frames, values = painted(0)["steps"]["observation"]["image"].frames, np.arange(16 * 7).reshape(16, 7) / 64
    values[:, 6] = np.arange(16) % 2
    own = simple_episode({"image_0": frames, "image_1": 0 * frames}, values, values, "open it")
    observation = {"image": Pictures(frames), "state": values, "natural_language_instruction": ["open it"] * 16}
    action = {"world_vector": values[:, :3], "rotation_delta": values[:, 3:6], "open_gripper": values[:, 6] > 0}
    older = {"steps": {"observation": observation, "action": action | {"terminate_episode": np.zeros(16)}}}
    entry = {"fps": 5, "embodiment": {"extends": "oxe_bridge", "normalize": "none"}}
    first, second = (
        small_data({"path": write_rlds(tmp_path / name, [episode]), **entry}).sample(0, 0, 2)
        for name, episode in (("own", own), ("older", older))
    )
    assert first["action"][0, :, :7].tolist() == values[2:14].tolist()
    for key in ("images", "state", "action", "text"):
        assert first[key].equal(second[key]), key


@pytest.mark.parametrize(
    ("split", "numbers"), [((), [1, 2, 3]), ("val", [0]), (["val", "train"], [1, 2, 3, 0]), ("all", [1, 2, 3, 0])]
)
def test_splits(tmp_path, split, numbers):
    episodes = {"val": [painted(0, 2)], "train": [painted(number, 2) for number in (1, 2, 3)]}
    root = write_rlds(tmp_path, episodes, template="{SPLIT}/{DATASET}.{FILEFORMAT}-{SHARD_INDEX}")
    shutil.copy(root / "val/painted.tfrecord-00000", root / "train/painted.tfrecord-00002")  # of another build
    reader = indexed(root, split=split)
    assert [reader.index.texts_at(episode, 0)[0] for episode in reader.index.ids] == [f"task {n}" for n in numbers]
    assert reader.schema.evaluation_splits == ({"val": (range(3, 4),)} if len(numbers) == 4 else {})


def test_the_episodes_own_fields(tmp_path):
    own = [{"path": f"lab/{word}", "good": word == "success", "score": np.float32(0.1)} for word in ("success", "fail")]
    root = write_rlds(tmp_path, [painted(0, 2) | {"episode_metadata": one, "id": -3} for one in own])
    format_ = open_format(str(root))
    assert format_.episode_fields(format_.episode_field_names()) == {
        "episode_metadata.good": [True, False],
        "episode_metadata.path": ["lab/success", "lab/fail"],
        "episode_metadata.score": [0.1, 0.1],
        "id": [-3, -3],
    }


def test_the_first_step_can_be_skipped(root, small_data):
    data = small_data({"path": root, "fps": 5, "embodiment": RAW, "options": {"skip_first_step": True}})
    assert data.sample_at(range(32))["state"][:, 0, 0].min() == 1


def test_what_is_known_of_a_public_dataset_is_told_but_not_applied(tmp_path):
    root = write_rlds(tmp_path, [painted(0, 2)], name="stanford_hydra_dataset_converted_externally_to_rlds")
    with pytest.raises(CotrainError, match=r"stores no frame rate .* 10 steps a second.* `fps: N`"):
        open_dataset(str(root))
    with pytest.raises(CotrainError, match=r"image has red and blue swapped.*bgr: \[image\]"):
        indexed(root)
    assert not indexed(root, bgr=False).track(0, "observation.image").footage.is_bgr
    assert not indexed(root, bgr=False).notes


def split(**keys):
    return {"splits": [{"name": "train", "shardLengths": ["2", "2"], **keys}]}


@pytest.mark.parametrize(
    ("file", "changes", "options", "message"),
    [
        *(
            ("dataset_info", {"fileFormat": one}, {}, f"are {one} files")
            for one in ("array_record", "riegeli", "parquet")
        ),
        ("dataset_info", {"splits": []}, {}, "build was never finished"),
        ("dataset_info", {}, {"split": "train[:95%]"}, "Its splits: train.* use `episodes`"),
        ("dataset_info", split(filepathTemplate="../{SHARD_INDEX}"), {}, "no file in the dataset's folder"),
        ("dataset_info", split(filepathTemplate="{DATASET}"), {}, "two shards are called"),
        ("dataset_info", split(shardLengths=["many"]), {}, "shardLengths.0"),
        ("dataset_info", split(shardLengths=["1000000"] * 11), {}, "past the limit"),
        ("features", {"featuresDict": None}, {}, "4.5 or later"),
        ("features", {"featuresDict": {"features": {"label": {"classLabel": {}}}}}, {}, "not RLDS. It has: label"),
        ("features", {}, {"bgr": "wrist"}, "`bgr` names wrist. Name some of its cameras: image"),
        ("features", {}, {"widths": {"action": 3}}, "`widths` names action"),
        ("features", {}, {"splt": "val"}, "did you mean 'split'"),
    ],
)
def test_refusals(root, file, changes, options, message):
    edit(root / f"{file}.json", **changes)
    with pytest.raises(CotrainError, match=message) as refusal:
        indexed(root, **options)
    assert str(root) in str(refusal.value)


def test_the_folders_round_a_dataset(root):
    shutil.copytree(root, root.with_name("9.0.0"))
    with pytest.raises(CotrainError, match=f"Did you mean {root}"):
        indexed(root.parent)
    with pytest.raises(CotrainError, match="never finished"):
        indexed(root.rename(root.with_name("incomplete.AB12_1.0.0")))


def flipped(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


def records(*episodes):
    return b"".join(framed(example(episode)) for episode in episodes)


@pytest.mark.parametrize(
    ("damage", "bad", "message"),
    [
        (lambda content: content[:-20], [3], "the file is cut"),
        (lambda content: b"", [2, 3], "only 0 of the 2 record"),
        (lambda content: content * 2, [2, 3], "more than the 2 record"),
        (lambda content: flipped(content, 0), [2, 3], "no record starts at byte 0"),
        (lambda content: flipped(content, 12), [2], "header is damaged"),
        (lambda content: zlib.compress(content, wbits=31), [2, 3], "compressed with gzip"),
        (lambda _: records(painted(2), with_steps(painted(3), action=np.ones((15, 2)))), [3], "action has 30 values"),
        (lambda _: records(painted(2), with_steps(painted(3), action=np.ones((16, 2), int))), [3], "as integers"),
    ],
)
def test_damage_costs_only_the_episodes_that_it_touches(root, damage, bad, message):
    (shard := root / SHARD.format(1)).write_bytes(damage(shard.read_bytes()))
    assert sorted(indexed(root).index.faults) == bad
    reader = indexed(root, verify=False)  # or the checksum would speak first
    assert sorted(reader.index.faults) == bad
    with pytest.raises(DataFault, match=f"{shard}: episode {bad[0]} .*{message}"):
        reader.numbers(bad[0], ["action"], 0, 1)
    for episode in {0, 1, 2, 3} - set(bad):
        assert read_paint(shown(reader, episode, [15])).tolist() == [[15, episode, 0]]


def test_pictures_that_are_too_few_or_damaged(tmp_path):
    short = with_steps(painted(0), observation=painted(0, 15)["steps"]["observation"])
    bomb = Encoded([np.zeros((800, 800, 3), np.uint8)] * 16, "zlib", (24, 32, 3))
    for name, episode, message in (
        ("short", short, "15 picture.* for 16 step"),
        ("bomb", with_steps(painted(0), observation={"image": bomb}), "does not end within"),
    ):
        with pytest.raises(DataFault, match=f"episode 0, observation.image: .*{message}"):
            shown(indexed(write_rlds(tmp_path / name, [episode])), 0, [0])


def test_only_the_checksum_shows_a_changed_number(root):
    (shard := root / SHARD.format(1)).write_bytes(
        shard.read_bytes().replace(np.float32(15.5).tobytes(), np.float32(99).tobytes(), 1)
    )
    assert indexed(root, verify=False).numbers(2, ["action"], 15, 16)["action"].tolist() == [[99, 2.5]]
    [(episode, fault)] = indexed(root).index.faults.items()
    assert (episode, "its checksum is wrong" in fault.cause) == (2, True)


def test_a_missing_shard_keeps_the_others_numbers(root):
    (root / SHARD.format(0)).unlink()
    reader = indexed(root)
    assert sorted(reader.index.faults) == [0, 1]
    assert 'add ["0:2"] to `exclude_episodes`' in reader.notes[0]
    assert reader.index.texts_at(2, 0) == ("task 2",)
    (root / SHARD.format(0)).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CotrainError, match="git lfs pull"):
        indexed(root)


def test_a_shard_that_is_rewritten_under_a_run(root):
    reader = indexed(root)
    (shard := root / SHARD.format(1)).write_bytes(shard.read_bytes())
    assert read_paint(shown(reader, 2, [7])).tolist() == [[7, 2, 0]]
    shard.write_bytes(records(painted(3), painted(2)))
    with pytest.raises(Changed):
        shown(reader, 2, [7])
    assert read_paint(shown(indexed(root), 2, [7])).tolist() == [[7, 3, 0]]


@dataclass(frozen=True)
class Watched(Folder):
    """Lists each read of a shard as its name and size, and fails those of the shards in `down`."""

    reads: list | None = None
    down: tuple = ()

    def connect(self, name):
        file, watched = super().connect(name), self

        class Connection:
            seek, close = file.seek, file.close

            def read(self, count):
                if name in watched.down:
                    raise OSError(5, "Input/output error")
                watched.reads.extend([(name, count)] * ("tfrecord" in name))
                return file.read(count)

        return Connection()


def watched_reader(root, down=()):
    storage = Watched(str(root), retry_seconds=0, reads=[], down=down)
    dataset = Dataset(Rlds.open(storage, 10, {}), lambda ids: ids >= 0)
    reader = dataset.reader(cameras=["observation.image"], columns=["action"], texts=["language_instruction"])
    return reader, storage.reads


def test_indexing_resumes_after_an_outage(root):
    with pytest.raises(Outage):
        watched_reader(root, down=(SHARD.format(1),))
    reader, reads = watched_reader(root)
    assert not reader.index.faults
    assert watched_reader(root)[1] == []
    (root / SHARD.format(1)).touch()
    reader, reads = watched_reader(root)
    assert {name for name, _ in reads} == {SHARD.format(1)}
    reads.clear()
    assert len(list(reader.whole_episodes(np.arange(4), ["action"]))) == 4  # as the statistics do
    assert reads == []


def test_a_window_is_one_read_of_its_own_pictures_and_rows(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(60, 16, 16, 3)).astype(np.uint8)
    wide = np.arange(60 * 1200).reshape(60, -1)
    root = write_rlds(tmp_path, [simple_episode(frames, wide, np.ones((60, 2)), "noise")])
    reader, reads = watched_reader(root)
    reads.clear()
    clip = reader.track(0, "observation.image").read(np.array([40, 42, 44])).clip
    np.testing.assert_array_equal(clip.pixels.reshape(3, 16, 16, 3), frames[40:45:2])
    [(_, size)] = reads
    assert size < 6 * frames[0].size
    reads.clear()
    np.testing.assert_array_equal(reader.numbers(0, ["observation.state"], 40, 45)["observation.state"], wide[40:45])
    assert [size for _, size in reads] == [60, 5 * 1200 * 4]


def test_swapped_colours_in_jpeg(tmp_path):
    frames = np.broadcast_to(np.array([200, 100, 0], np.uint8), (2, 16, 16, 3))
    root = write_rlds(tmp_path, [simple_episode(frames, np.ones((2, 1)), np.ones((2, 1)), "orange", "jpeg")])
    np.testing.assert_allclose(shown(indexed(root, bgr=True), 0, [0, 1]), frames[..., ::-1], atol=2)


def jpeg(width=48, **settings):
    ramp = np.linspace([200, 60, 0], [40, 120, 220], width).astype(np.uint8)
    Image.fromarray(np.tile(ramp, (32, 1, 1))).save(file := io.BytesIO(), "JPEG", quality=95, **settings)
    return file.getvalue()


@pytest.mark.parametrize(
    "settings", [{}, {"progressive": True}, {"optimize": True, "comment": "a", "exif": b"Exif\0\0?"}]
)
def test_a_jpeg_that_is_kept_in_yuv_has_pillows_colours(settings):
    clip = decode_jpegs(None, [("here", content := jpeg(**settings))] * 2)
    assert clip.yuv
    difference = as_rgb(clip).astype(int) - np.asarray(Image.open(io.BytesIO(content)))
    assert np.abs(difference).max() <= 6  # Pillow interpolates the chroma, which changes by 5 levels a pixel here
    assert np.abs(difference.mean(axis=(0, 1, 2))).max() < 1


def test_other_jpegs_are_left_to_pillow_and_damaged_ones_refused():
    for other in (jpeg(subsampling=0), jpeg(47), jpeg(32), jpeg()[:-20]):
        assert decode_jpegs(None, [("here", jpeg()), ("there", other)]) is None
    with pytest.raises(DataFault, match="there: the picture cannot be decoded"):
        decode_jpegs(None, [("here", jpeg()), ("there", jpeg()[:-60] + b"\xff" * 9 + b"\xd9")])
