"""The Processor: batch axes, decoding, and its stored forms."""

import copy
import json
import subprocess
import sys

import lightning
import numpy as np
import pytest
import torch

from cotrain import CotrainDataModule, CotrainError, Processor
from tests.model_inputs.generated import CAMERA, arm, dataset_of, motion_columns
from tests.painted import SMALL

WRIST = "observation.images.wrist"
STATE = ("observation.state", "observation.grip")
EMBODIMENT = {
    "name": "arm",
    "views": ["front", {"name": "wrist", "optional": True}],
    "layout": "side_by_side",
    "prompt": "{instruction}",
    "state": [{"name": "arm", "aliases": [["state", "grip"]]}],
    "action": [{"name": "arm", "column": "action"}],
    "steps": [{"step": "relative_action", "parts": ["arm"]}],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory, tokenizer):
    columns = motion_columns(action=4) | {"observation.grip": np.linspace(0, 1, 30)[:, None]}
    root = dataset_of(tmp_path_factory.mktemp("robot") / "robot", columns, cameras=(CAMERA, WRIST))
    entries = [{"path": root, "embodiment": EMBODIMENT}, {"path": root, "name": "absolute", "embodiment": arm()}]
    return CotrainDataModule(datasets=entries, tokenizer=tokenizer, statistics={"per_horizon": True}, **SMALL)


@pytest.fixture(scope="module")
def processor(data):
    return data.processor()


def observed(pictures=(), states=(), **others):
    """With these leading axes. The gripper is a scalar column, and None removes a key."""
    rng = np.random.default_rng(0)
    given = {camera: rng.integers(0, 256, (*pictures, 48, 32, 3), np.uint8) for camera in (CAMERA, WRIST)}
    given |= {"observation.state": rng.normal(size=(*states, 3)), "observation.grip": rng.random(states), "task": "go"}
    return {key: value for key, value in (given | others).items() if value is not None}


def same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("pictures", "states", "task", "batched", "expected"),
    [
        ((), (), "go", None, (1, 1, 1)),
        ((), (1,), ["go"], None, (1, 1, 1)),
        ((1,), (1,), "go", None, (1, 1, 1)),
        ((4,), (), "go", None, (1, 4, 1)),
        ((4,), (1,), ["go"], None, (1, 4, 1)),
        ((4,), (4,), "go", None, (4, 1, 1)),
        ((4,), (4, 1), ["go"] * 4, None, (4, 1, 1)),
        ((5,), (2,), "go", None, (1, 5, 2)),
        ((5,), (2,), "go", False, (1, 5, 2)),
        ((2,), (2,), "go", True, (2, 1, 1)),
        ((2, 4), (2,), "go", None, (2, 4, 1)),
        ((2, 5), (2, 2), np.array(["a", "b"]), None, (2, 5, 2)),
    ],
)
def test_missing_axes_are_added(processor, pictures, states, task, batched, expected):
    size, frames, blocks = expected
    inputs = processor.encode(observed(pictures, states, task=task), batched=batched)
    assert (inputs["images"].shape, inputs["state"].shape) == ((size, frames, 48, 64, 3), (size, blocks, 64))
    assert {len(value) for value in inputs.values()} == {size}
    assert "action" not in inputs


def test_without_a_state_the_task_or_the_caller_tells_batch_from_clip(tmp_path, small_data):
    processor = small_data({"path": dataset_of(tmp_path, motion_columns()), "embodiment": "mecka_hands"}).processor()
    pictures = {CAMERA: np.zeros((2, 8, 8, 3), np.uint8)}
    for task, batched, shape in (("go", None, (1, 2)), (["a", "b"], None, (2, 1)), ("go", True, (2, 1))):
        assert processor.encode(pictures | {"task": task}, batched=batched)["images"].shape[:2] == shape
    with pytest.raises(CotrainError, match="no action parts"):
        processor.decode(np.zeros(32))


def test_a_batch_equals_its_observations(processor):
    batch = observed((3,), (3,), task=["a", "b", "c"], episode_index=np.arange(3))
    together = processor.encode(batch)
    assert together["episode_index"].tolist() == [0, 1, 2]
    for at in range(3):
        alone = processor.encode({key: value[at] for key, value in batch.items()})
        same(alone, {key: value[at : at + 1] for key, value in together.items()})


def test_every_spelling_of_an_observation_gives_the_same(processor):
    given = observed()
    before, expected = copy.deepcopy(given), processor.encode(given)
    state = np.append(*(given[key] for key in STATE))
    lerobot = {key: torch.from_numpy(given[key]).permute(2, 0, 1) / 255 for key in (CAMERA, WRIST)}
    nested = {
        "images": {"front": given[CAMERA], "wrist": given[WRIST] / 255},
        "state": state[:3].tolist(),
        "grip": state[3],
    }
    dreamzero = {"video.front": given[CAMERA][None], "video.wrist": given[WRIST][None], "state.arm": state[None]}
    for other in (
        given | lerobot | {"observation.state": torch.tensor(state[:3]), "reward": torch.zeros(4)},
        {"observation": nested, "task": b"go"},
        dreamzero | {"annotation.a": "N/A", "annotation.b": np.array(["go"])},
        {"annotation.human.task": np.array(3)} | given,  # a dataset's row, where annotations are task indices
    ):
        same(processor.encode(other), expected)
    np.testing.assert_equal(given, before)


def test_the_instruction_may_be_under_the_datasets_own_column(data, tmp_path):
    data.processor().save(tmp_path)
    stored = json.loads((tmp_path / "processor.json").read_text())
    stored["robot"]["instructions"] = ["language_instruction"]
    (tmp_path / "processor.json").write_text(json.dumps(stored))
    processor = Processor.load(tmp_path)
    same(processor.encode(observed(task=None, language_instruction="go")), processor.encode(observed()))


def test_a_missing_optional_view_is_black_and_masked(processor):
    inputs = processor.encode(observed(**{WRIST: None}))
    assert inputs["view_mask"].tolist() == [[True, False]]
    assert not inputs["images"][..., 32:, :].any()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1], "Expected a dict"),
        (observed(**{CAMERA: None}), "no 'observation.images.front'"),
        (observed(**{"observation.grip": None}), "Add the state"),
        (observed(**{"observation.state": np.zeros(4)}), "it was 3 wide"),
        (observed(**{"observation.grip": np.nan}), "NaN"),
        (observed(**{"observation.grip": np.zeros(2)}), "leading axes"),
        (observed(**{CAMERA: np.full((8, 8, 3), 255.0)}), r"floats in \[0, 1\]"),
        (observed(**{CAMERA: np.zeros((8, 8), np.uint8)}), "not RGB"),
        (observed(**{CAMERA: np.zeros((2, 8, 8, 3), np.uint8)}), "same samples and frames"),
        (observed((4,), (3,)), "one state for each sample"),
        (observed((2,), (2,), task=["a", "b", "c"]), "lists 3 instructions"),
        (observed((2,), (2,), index=0), "one for each"),
        (observed(task=3), "must be text"),
    ],
)
def test_bad_observations(processor, given, message):
    with pytest.raises(CotrainError, match=message):
        processor.encode(given)


def test_decoding_keeps_the_predictions_axes(processor):
    predicted, batch = torch.linspace(-1, 1, 2 * 6 * 32).reshape(2, 6, 32), observed((2,), (2,))
    together = processor.decode(predicted, batch)["arm"]
    state = {key: batch[key][1] for key in STATE}
    assert together.shape == (2, 6, 4)
    np.testing.assert_array_equal(processor.decode(predicted[1], state)["arm"], together[1])
    np.testing.assert_array_equal(processor.decode(predicted[1, :2], state)["arm"], together[1, :2])
    np.testing.assert_array_equal(processor.decode(predicted[1, 0], state)["arm"], together[1, 0])
    np.testing.assert_allclose(processor.decode(predicted.bfloat16(), batch)["arm"], together, atol=0.05)
    moved = processor.decode(predicted[1], state | {"observation.grip": state["observation.grip"] + 5})["arm"]
    np.testing.assert_allclose(moved - together[1], [[0, 0, 0, 5]] * 6, atol=1e-12)


@pytest.mark.parametrize(
    ("predicted", "observation", "message"),
    [
        (np.zeros((6, 32)), None, "needs the raw state"),
        (np.zeros((12, 32)), observed(), "needs the raw state"),
        (np.zeros((3, 6, 32)), observed(states=(2,)), "a batch of 3"),
        (np.zeros((6, 3)), observed(), "at least 4 wide"),
        (np.full((6, 32), np.nan), observed(), "NaN"),
    ],
)
def test_bad_predictions(processor, predicted, observation, message):
    with pytest.raises(CotrainError, match=message):
        processor.decode(predicted, observation)


def test_a_snapping_step_cannot_hide_that_the_state_is_missing(tmp_path, small_data):
    steps = [{"step": "snap_gripper", "parts": ["arm"]}, {"step": "relative_action", "parts": ["arm"]}]
    processor = small_data({"path": dataset_of(tmp_path, motion_columns()), "embodiment": arm(steps=steps)}).processor()
    with pytest.raises(CotrainError, match="needs the raw state"):
        processor.decode(np.zeros((6, 32)))


def test_flat_action_follows_the_datasets_columns(tmp_path, small_data):
    root = dataset_of(tmp_path, motion_columns() | {"action.grip": np.eye(30, 1)})
    parts = [{"name": "grip"}, {"name": "arm", "column": "action", "slice": [1, 3]}]
    processor = small_data({"path": root, "embodiment": arm(action=parts)}).processor()
    assert processor.flat_action({"grip": [9], "arm": [1, 2]}, fill=-1).tolist() == [-1, 1, 2, 9]
    for bad, message in (({"grip": [9]}, "arm are missing"), ({"grip": [9], "arm": [1]}, "arm: shape")):
        with pytest.raises(CotrainError, match=message):
            processor.flat_action(bad)


def test_split_views_undoes_the_tiling(tmp_path, small_data):
    root = dataset_of(tmp_path, motion_columns(), cameras=["a", "b", "c"])
    processor = small_data({"path": root, "embodiment": {"views": list("abc"), "layout": "wrist_wide"}}).processor()
    views = dict(zip("abc", np.random.default_rng(0).integers(0, 256, (3, 1, 2, 24, 32, 3), np.uint8), strict=True))
    canvas = processor.encode(views)["images"]
    np.testing.assert_equal(processor.split_views(canvas), views)
    np.testing.assert_equal(processor.split_views(canvas.movedim(-1, -3).float()), views)
    assert processor.split_views(np.zeros((160, 320, 3)))["c"].shape == (80, 160, 3)
    with pytest.raises(CotrainError, match="canvas: shape"):
        processor.split_views(np.zeros((8, 8)))


def check_alike(one, other):
    same(one.encode(observed()), other.encode(observed()))
    predicted = np.linspace(-1, 1, 6 * 32).reshape(6, 32)
    np.testing.assert_equal(one.decode(predicted, observed()), other.decode(predicted, observed()))


def test_save_and_load_without_lightning(processor, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    processor.save("~/saved")
    assert sorted(path.name for path in (tmp_path / "saved").iterdir()) == ["processor.json", "tokenizer.json"]
    check_alike(Processor.load("~/saved"), processor)
    program = (
        "import sys; from cotrain import Processor; print(Processor.load(sys.argv[1]).steps_per_second, "
        "*{'lightning', 'transformers', 'av', 'pyarrow'} & sys.modules.keys())"
    )
    monkeypatch.undo()
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "saved"], text=True) == "15.0\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.update(version=2, more=1), "Upgrade cotrain"),
        (lambda stored: stored.pop("format"), "not in the format"),
        (lambda stored: stored.pop("robot"), "robot: this key is required"),
        (lambda stored: stored["statistics"]["action"].clear(), "no q01"),
    ],
)
def test_a_bad_folder_is_named(processor, tmp_path, change, message):
    with pytest.raises(CotrainError, match=r"processor\.json: cannot be read"):
        Processor.load(tmp_path)
    processor.save(tmp_path)
    change(stored := json.loads((tmp_path / "processor.json").read_text()))
    (tmp_path / "processor.json").write_text(json.dumps(stored))
    with pytest.raises(CotrainError, match=f"processor.json.*{message}"):
        Processor.load(tmp_path)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return batch["action"].mean() * self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")
def test_from_checkpoint(data, tmp_path):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer, file = lightning.Trainer(max_steps=1, accelerator="cpu", **quiet), tmp_path / "last.ckpt"
    trainer.fit(Model(), datamodule=data)
    trainer.save_checkpoint(file)
    check_alike(Processor.from_checkpoint(file), data.processor())
    check_alike(Processor.from_checkpoint(str(file), "absolute"), data.processor(1))
    check_alike(Processor.from_checkpoint(torch.load(file, weights_only=True), 1), data.processor(1))
    with pytest.raises(CotrainError, match="robot, absolute"):
        Processor.from_checkpoint(file, 2)
    with pytest.raises(CotrainError, match="tokenizer"):
        Processor.from_checkpoint(data.state_dict() | {"tokenizer": "damaged"})


@pytest.mark.parametrize("name", ["meta.pt", "checkpoint/mp_rank_00_model_states.pt"], ids=["FSDP", "DeepSpeed"])
def test_from_a_sharded_checkpoint(data, tmp_path, name):
    (tmp_path / "checkpoint").mkdir()
    torch.save({"CotrainDataModule": data.state_dict()}, tmp_path / name)
    check_alike(Processor.from_checkpoint(tmp_path), data.processor())


@pytest.mark.parametrize("content", [None, b"", b"not a checkpoint", {"state_dict": {}}, torch.zeros(1)])
def test_a_bad_checkpoint_is_named(tmp_path, content):
    if isinstance(content, bytes):
        (tmp_path / "bad.ckpt").write_bytes(content)
    elif content is not None:
        torch.save(content, tmp_path / "bad.ckpt")
    with pytest.raises(CotrainError, match=r"bad\.ckpt"):
        Processor.from_checkpoint(tmp_path / "bad.ckpt")
