"""Poses, frames, anchors, masks and places, against 4×4 matrices that SciPy makes."""

import itertools

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from cotrain import CotrainError, CotrainStream, PolicyRunner, Processor
from cotrain.recipe.loading import CONFIGS, load_embodiment, load_mixture
from cotrain.testing import Episode, write_dataset
from cotrain.video.encode import write_video
from tests.formats.hdf5_files import film, write_hdf5
from tests.formats.rlds_writing import simple_episode, write_rlds
from tests.painted import FAST, SMALL, painted_episode
from tests.project.test_docs import droid_like

ROWS, START, STEPS, BLOCK = 30, 3, 12, 6
LOST = [7, 8]
SPELLINGS = {
    "axis_angle": lambda turn: turn.as_rotvec(),
    "quaternion": lambda turn: turn.as_quat()[:, [3, 0, 1, 2]],
    "quaternion_xyzw": lambda turn: turn.as_quat(),
    "fixed_angles_xyz": lambda turn: turn.as_euler("xyz"),
    "euler_angles_ypr": lambda turn: turn.as_euler("ZYX"),
    "rotation_6d": lambda turn: turn.as_matrix()[:, :2].reshape(-1, 6),
    "rotation_6d_columns": lambda turn: turn.as_matrix().swapaxes(1, 2)[:, :2].reshape(-1, 6),
}


def poses(seed, count=ROWS):
    rng, matrices = np.random.default_rng(seed), np.tile(np.eye(4), (count, 1, 1))
    matrices[:, :3, :3] = Rotation.random(count, rng).as_matrix()
    matrices[:, :3, 3] = rng.uniform(-0.3, 0.3, (count, 3))
    return matrices


def spelt(matrices, spelling):
    if spelling == "matrix":
        return matrices.reshape(-1, 16)
    return np.hstack([matrices[:, :3, 3], SPELLINGS[spelling](Rotation.from_matrix(matrices[:, :3, :3]))])


HAND, CAMERA, (TOOL, BASE) = poses(0), poses(1), poses(2, 2)
TWIST = TOOL.copy()
TWIST[:3, 3] = 0
CHANGES = {
    "camera": {"into": "camera"},
    "base": {"into": BASE.tolist()},
    "tool": {"tool": TOOL.tolist()},
    "twist": {"tool": TWIST[:3, :3].tolist()},
}
COLUMNS = {"step": "rotation", "parts": ["left_rotation"], "to": "rotation_6d_columns"}
DROP = {"step": "drop_state", "parts": ["camera_position", "camera_rotation"]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    episode = painted_episode(0, ROWS)
    is_lost = np.isin(np.arange(ROWS), LOST)[:, None]
    columns = {name: spelt(HAND, name) for name in ("matrix", *SPELLINGS)} | {"camera": spelt(CAMERA, "matrix")}
    columns |= {"unsure": np.where(is_lost, 1e9, columns["matrix"]), "confidence": 1.0 - is_lost}
    columns["transposed"] = spelt(HAND.swapaxes(1, 2), "matrix")
    return write_dataset(
        tmp_path_factory.mktemp("poses"), [Episode(episode.videos, columns, episode.tasks)], encoding=FAST
    )


@pytest.fixture
def stream_of(root, small_recipe):
    def make(steps=(), spelling="matrix", hand=None, normalize="none", **keys):
        part = {"name": "left", "column": spelling, "pose": spelling} | (hand or {})
        state = [part, {"name": "camera", "column": "camera", "pose": "matrix"}]
        robot = {
            "state": state,
            "action": [part | {"ahead": 1}],
            "steps": [*steps, COLUMNS, DROP],
            "normalize": normalize,
        }
        return CotrainStream(small_recipe({"path": root, "embodiment": robot}, extras=["raw_state"], **keys))

    return make


def relative(to, *, in_tool_frame=True):
    frame = {"left_position": "left_rotation"} if in_tool_frame else {}
    return {"step": "relative_action", "parts": ["left_position", "left_rotation"], "to": to, "frame": frame}


def expected_actions(change, to, in_tool_frame):
    actions = []
    for row in range(START, START + STEPS):
        block = row - (row - START) % BLOCK
        left = np.linalg.inv({"camera": CAMERA[block], "base": BASE}.get(change, np.eye(4)))
        seen = left @ HAND @ {"tool": TOOL, "twist": TWIST}.get(change, np.eye(4))
        action = seen[row + 1]
        if to:
            anchor = seen[{"block": block, "window": START, "previous": row}[to]]
            action = np.linalg.inv(anchor) @ action
            if not in_tool_frame:
                action[:3, 3] = seen[row + 1, :3, 3] - anchor[:3, 3]
        actions.append(action)
    return spelt(np.array(actions), "rotation_6d_columns")


def observation(rows, spelling="matrix"):
    pictures = np.zeros((1, 5, 24, 32, 3), np.uint8)
    hand = HAND[None, rows] if spelling == "matrix" else spelt(HAND, spelling)[None, rows]
    return {"observation.images.front": pictures, spelling: hand, "camera": CAMERA[None, rows], "task": ["wave"]}


ORDERS = [
    (change, to, in_tool_frame, is_first)
    for change, to, in_tool_frame, is_first in itertools.product(
        CHANGES, ("block", "window", "previous"), *[(True, False)] * 2
    )
    if is_first or in_tool_frame or change != "tool"
] + [(change, None, False, True) for change in CHANGES]


@pytest.mark.parametrize(("change", "to", "in_tool_frame", "is_first"), ORDERS)
def test_frames_and_anchors_in_either_order(stream_of, change, to, in_tool_frame, is_first):
    spelling = (
        np.random.default_rng(ORDERS.index((change, to, in_tool_frame, is_first))).choice(["matrix", *SPELLINGS]).item()
    )
    steps = [
        {"step": "change_frame", "pose": "left", **CHANGES[change]},
        *([relative(to, in_tool_frame=in_tool_frame)] if to else []),
    ]
    stream = stream_of(
        steps if is_first else steps[::-1], spelling, action_space={"left_rotation": 2, "left_position": 20}
    )
    batch, processor = stream.sample(0, 0, START), stream.processor()
    places = [20, 21, 22, *range(2, 8)]
    np.testing.assert_allclose(batch["action"][0, :, places], expected_actions(change, to, in_tool_frame), atol=1e-6)
    assert batch["action_mask"][0].any(dim=0).nonzero().flatten().tolist() == sorted(places)
    assert not batch["action"][~batch["action_mask"]].any()

    given = observation([START, START + BLOCK], spelling)
    decoded = processor.decode(batch["action"], given)
    recorded = spelt(HAND[START + 1 : START + 1 + STEPS], spelling)
    flat = processor.flat_action(decoded)[0]
    if spelling.startswith("quaternion"):
        flat[:, 3:] *= np.sign((flat[:, 3:] * recorded[:, 3:]).sum(axis=1, keepdims=True))
    np.testing.assert_allclose(flat, recorded, atol=1e-6)

    served = processor.encode(given | {f"action.{name}": part for name, part in decoded.items()})
    for key in ("state", "state_mask", "action", "action_mask"):
        torch.testing.assert_close(served[key], batch[key], atol=1e-6, rtol=0)


def test_one_state_decodes_a_window_that_refers_to_its_start(stream_of):
    stream = stream_of([relative("window")])
    action = stream.sample(0, 0, START)["action"]
    decoded = stream.processor().decode(action, observation([START]))
    np.testing.assert_allclose(decoded["left_position"][0], HAND[START + 1 :][:STEPS, :3, 3], atol=1e-6)
    with pytest.raises(CotrainError, match="start of each"):
        stream_of([relative("block")]).processor().decode(action, observation([START]))


@pytest.mark.parametrize("to", ["block", "window", "previous"])
def test_a_saved_processor_replays_the_hand(stream_of, tmp_path, to):
    stream = stream_of([{"step": "change_frame", "pose": "left", "into": "camera"}, relative(to)], normalize="mean_std")
    stream.processor().save(tmp_path)
    runner = PolicyRunner(Processor.load(tmp_path), lambda inputs: stream.sample(0, 0, START)["action"], STEPS)
    for row in range(START, START + STEPS):
        given = {
            "observation.images.front": np.zeros((24, 32, 3), np.uint8),
            "matrix": HAND[row],
            "camera": CAMERA[row],
        }
        np.testing.assert_allclose(runner.processor.flat_action(runner.step(given)), HAND[row + 1].ravel(), atol=1e-6)


def test_statistics_cover_every_block_of_a_window(stream_of):
    stream = stream_of([relative("window", in_tool_frame=False)], normalize="mean_std")
    points = HAND[:, :3, 3]
    changes = [
        points[row + 1 : row + 1 + BLOCK] - points[row - back]
        for back in (0, BLOCK)
        for row in range(back, ROWS - BLOCK + 1)
    ]
    np.testing.assert_allclose(
        stream.mixture.statistics[0].action["left_position"]["mean"], np.vstack(changes).mean(axis=0), atol=1e-9
    )


@pytest.mark.parametrize("valid", [{"confidence": {"min": 0.5}}, {"unsure": {"max": 1e6}}])
@pytest.mark.parametrize(("to", "masked_rows"), [("block", [6, 7]), ("window", [6, 7]), ("previous", [6, 7, 8])])
def test_a_lost_hand_is_masked_and_spoils_nothing(stream_of, valid, to, masked_rows):
    hand = {"column": "unsure", "valid": valid}
    batch = stream_of([relative(to)], hand=hand).sample(0, 0, START)
    is_real = ~np.isin(np.arange(START, START + STEPS), masked_rows)
    assert batch["action_mask"][0, :, :9].tolist() == is_real[:, None].repeat(9, axis=1).tolist()
    expected = expected_actions(None, to, True) * is_real[:, None]
    np.testing.assert_allclose(batch["action"][0, :, :9], expected, atol=1e-6)
    statistics = stream_of([relative(to)], hand=hand, normalize="min_max").mixture.statistics[0]
    assert max(statistics[kind]["left_position"]["max"].max() for kind in ("state", "action")) < 1.1


def test_a_block_whose_anchor_is_lost_is_masked_in_training_and_serving(stream_of):
    stream = stream_of([relative("block")], hand={"column": "unsure", "valid": {"confidence": {"min": 0.5}}})
    batch, processor = stream.sample(0, 0, LOST[0]), stream.processor()
    assert batch["action_mask"][0, :, 0].tolist() == [False] * BLOCK + [True] * BLOCK
    decoded = processor.decode(batch["action"], batch)["left_position"][0]
    assert np.isnan(decoded[:BLOCK]).all()
    np.testing.assert_allclose(decoded[BLOCK:], HAND[14:20, :3, 3], atol=1e-6)
    given = observation([7, 13])
    served = processor.encode(given | {"unsure": given["matrix"], "confidence": [[[0], [1]]]})
    assert served["state_mask"].tolist() == batch["state_mask"].tolist()


def test_the_last_row_has_no_next_state(stream_of):
    assert stream_of().sample(0, 0, ROWS - 3)["action_mask"][0, :, 0].tolist() == [True] * 2 + [False] * 10


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"action_space": {"left_position": 0}}, "no place for left_rotation"),
        ({"action_space": {"left_position": 0, "left_rotation": 2}}, "overlap at dimension 2"),
        ({"state_space": {"left_position": 0, "left_rotation": 59}}, "max_state_dim is 64"),
        ({"hand": {"ahead": 1}}, "no robot could observe"),
        ({"window": {"rate": 10}, "statistics": {"per_horizon": True}}, "steps that fall on rows"),
        (
            {
                "steps": [
                    relative("block") | {"frame": {"left_position": "camera_rotation"}},
                    {"step": "change_frame", "pose": "left", "into": "camera"},
                ]
            },
            "in the frame of 'camera_rotation'",
        ),
        ({"hand": {"column": "transposed"}}, "column by column"),
        ({"hand": {"column": "axis_angle"}}, "takes 16"),
        ({"steps": [relative("block")] * 2}, "already holds changes"),
        ({"steps": [{"step": "change_frame", "pose": "right", "into": "camera"}]}, "no pose right"),
        ({"steps": [{"step": "change_frame", "pose": "left", "tool": (2 * TOOL).tolist()}]}, "must be a rotation"),
        (
            {
                "steps": [
                    relative("block", in_tool_frame=False),
                    {"step": "change_frame", "pose": "left", **CHANGES["tool"]},
                ]
            },
            "before `relative_action`",
        ),
    ],
)
def test_refusals(stream_of, keys, phrase):
    with pytest.raises(CotrainError, match=phrase):
        stream_of(**keys)


def write_egodex(root):
    """The second episode has no confidences."""
    columns = {part.column for part in load_embodiment("egodex_hands").state}
    for number in range(2):
        arrays = {column: HAND.astype(np.float32) for column in columns} | {
            "transforms/camera": CAMERA.astype(np.float32)
        }
        if number == 0:
            arrays |= {column.replace("transforms", "confidences"): np.ones(ROWS, np.float32) for column in columns}
            arrays["confidences/leftHand"] = 1 - np.isin(np.arange(ROWS), LOST).astype(np.float32)
        write_hdf5(root / f"wave/{number}.hdf5", arrays, {"/": {"llm_description": "wave"}})
        write_video(root / f"wave/{number}.mp4", film(number, ROWS), 30, FAST)
    return root


def test_egodex_hands_are_in_the_cameras_frame(tmp_path, small_recipe):
    entry = {"path": write_egodex(tmp_path), "embodiment": "egodex_hands"}
    stream = CotrainStream(small_recipe(entry, max_action_dim=48, extras=["raw_state"]))
    expected = expected_actions("camera", None, False)
    for episode, lost in enumerate([[3, 4], []]):
        batch = stream.sample(0, episode, START)
        assert (~batch["action_mask"][0]).nonzero().tolist() == [[step, at] for step in lost for at in range(9)]
        np.testing.assert_allclose(batch["action"][0, :, 27:33], expected[:, 3:], atol=1e-6)
        state = spelt(np.linalg.inv(CAMERA[[START]]) @ HAND[START], "rotation_6d_columns")
        np.testing.assert_allclose(batch["state"][0, :1, 3:9], state[:, 3:], atol=1e-6)
    assert len(stream.processor().decode(batch["action"], batch)) == 14


def test_the_shipped_mixture_puts_hands_and_arms_in_the_same_places(tmp_path, tokenizer, monkeypatch):
    write_egodex(tmp_path / "egodex")
    droid_like(tmp_path / "droid")
    state = np.hstack([spelt(HAND, "fixed_angles_xyz"), np.arange(ROWS)[:, None] % 2]).astype(np.float32)
    write_rlds(tmp_path / "bridge_dataset", [simple_episode(film(0, ROWS), state, state, "go")])
    monkeypatch.setenv("DATA", str(tmp_path))
    stream = CotrainStream(load_mixture(CONFIGS / "mixtures/hands_and_arms.yaml", SMALL | {"tokenizer": tokenizer}))
    hands, droid, bridge = (stream.sample(dataset, 0, 0) for dataset in range(3))
    assert (~hands["action_mask"][0, 0]).nonzero().flatten().tolist() == [9, 34]
    assert all(arm["action_mask"][0, 0].tolist() == [True] * 10 + [False] * 40 for arm in (droid, bridge))
    np.testing.assert_allclose(bridge["action"][0, :, 3:9], spelt(HAND[1:13], "rotation_6d_columns")[:, 3:], atol=1e-6)
    assert len({int(batch["embodiment_id"]) for batch in (hands, droid, bridge)}) == 3


def test_what_a_batch_masks_is_not_decoded_scored_or_hidden_in_the_history(stream_of):
    hand = {"column": "unsure", "valid": {"confidence": {"min": 0.5}}}
    stream = stream_of([relative("previous")], hand=hand, window={"history": [-2, -1]})
    batch = stream.sample(0, 0, 4)
    decoded = stream.processor().decode(batch["action"], batch)["left_position"][0]
    assert np.isnan(decoded[:, 0]).tolist() == [False] * 2 + [True] * 4 + [False] * 6
    assert stream.action_errors(batch["action"], batch)["left_position"].item() < 1e-6
    assert stream.sample(0, 0, 10)["history_state_mask"][0, :, 0].tolist() == [False, True]

    runner = PolicyRunner(stream.processor(), lambda inputs: stream.sample(0, 0, 12)["action"])
    given = {"observation.images.front": np.zeros((24, 32, 3), np.uint8), "camera": CAMERA[0], "unsure": HAND[0]}
    with pytest.raises(CotrainError, match="masked"):
        runner.step(given | {"confidence": 0})


@pytest.mark.parametrize("key", ["fine_tune_from", "statistics"])
def test_statistics_of_another_ahead_are_refused(stream_of, tmp_path, key):
    stream = stream_of([relative("block")], normalize="q99")
    stream.processor().save(tmp_path)
    entry = stream.recipe.datasets[0]
    later = entry.embodiment.with_changes(action=(entry.embodiment.action[0].with_changes(ahead=2),))
    recipe = stream.recipe.with_changes(datasets=(entry.with_changes(embodiment=later),))
    with pytest.raises(CotrainError, match=r"`ahead`|another state, action or steps"):
        CotrainStream(recipe, **{key: tmp_path if key == "fine_tune_from" else {"file": tmp_path}})
