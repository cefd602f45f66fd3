"""The same episodes in every format: they give the same samples, conform, and train and resume in one mixture."""

import json
import signal

import numpy as np
import pytest

from cotrain import CotrainDataModule, CotrainError
from cotrain.formats import check_format
from cotrain.testing import Episode, write_clips, write_dataset
from tests.formats.clip_files import write_tar
from tests.formats.hdf5_files import film, read_film, write_episode
from tests.formats.rlds_writing import simple_episode, write_rlds
from tests.painted import FAST, RAW, SMALL, painted_episode
from tests.reading.expecting import prompt_of
from tests.stream.launching import PROGRAMS, Job
from tests.stream.recording import Recorder, batches_of, trainer_with

FPS, LENGTH = 15, 24
TASKS = ["a human hand", "the robot"]
WITH_NUMBERS, WITHOUT = ["lerobot", "hdf5", "rlds"], ["clips", "tar"]


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    root, films = tmp_path_factory.mktemp("formats"), [film(number, LENGTH) for number in range(len(TASKS))]
    columns = [painted_episode(number, LENGTH).columns for number in range(len(TASKS))]
    episodes = [(frames, *own.values(), task) for frames, own, task in zip(films, columns, TASKS, strict=True)]
    tables = [Episode({"observation.images.top": films[at]}, columns[at], [TASKS[at]] * LENGTH) for at in (0, 1)]
    write_dataset(root / "lerobot", tables, fps=FPS, encoding=FAST)
    for number, (frames, *rest) in enumerate(episodes):
        write_episode(root / f"hdf5/episode_{number}.hdf5", {"top": frames}, *rest)
    write_rlds(root / "rlds", [simple_episode(*episode, "jpeg") for episode in episodes])
    write_clips(root / "clips", zip(films, TASKS, strict=True), FPS, FAST)
    write_tar(root / "tar/shard.tar", {path.name: path.read_bytes() for path in sorted((root / "clips").iterdir())})
    rates = {"hdf5": {"fps": FPS}, "rlds": {"fps": FPS}}
    return {name: {"path": str(root / name)} | rates.get(name, {}) for name in [*WITH_NUMBERS, *WITHOUT]}


@pytest.mark.parametrize("name", [*WITH_NUMBERS, *WITHOUT])
def test_each_gives_what_was_written(entries, small_data, name):
    state = [{"name": "state", "column": "observations/qpos" if name == "hdf5" else "observation.state"}]
    embodiment = (RAW | {"state": state} if name in WITH_NUMBERS else {"name": "painted"}) | {"prompt": "{instruction}"}
    data = small_data(entries[name] | {"embodiment": embodiment}, video={"height": 32, "width": 32})
    for episode, start in [(0, 0), (0, 7), (1, 11)]:
        batch, written = data.sample(0, episode, start), painted_episode(episode, LENGTH).columns
        images, rows = batch["images"][0].numpy(), np.arange(start, start + 13, 3)
        assert read_film(images).tolist() == [[row, episode, 0] for row in rows]
        assert np.abs(images.astype(int) - film(episode, LENGTH)[rows]).mean() < (1e-9 if name == "hdf5" else 4)
        assert prompt_of(data, episode, start) == TASKS[episode]
        if name in WITH_NUMBERS:
            assert np.array_equal(batch["state"][0, :, :4], written["observation.state"][start : start + 12 : 6])
            assert np.array_equal(batch["action"][0, :, :4], written["action"][start : start + 12])
        assert batch["action_mask"].any() == batch["state_mask"].any() == (name in WITH_NUMBERS)


@pytest.mark.parametrize("name", [*WITH_NUMBERS, *WITHOUT])
def test_each_conforms(entries, name):
    check_format(**entries[name])


@pytest.mark.parametrize("name", ["hdf5", "rlds"])
def test_a_missing_rate_is_asked_for(entries, small_data, name):
    with pytest.raises(CotrainError, match=r"no frame rate.*`fps: N`"):
        small_data(entries[name]["path"])


def test_one_mixture_of_them_all_is_killed_and_resumes_on_two_ranks(entries, tokenizer, tmp_path):
    recipe = SMALL | {
        "datasets": list(entries.values()),
        "tokenizer": tokenizer,
        "video": SMALL["video"] | {"augment": True, "crop": 0.9},
        "global_batch_size": 10,
    }
    flags, whole = {"max_steps": 7}, Recorder()
    trainer_with(**flags).fit(whole, datamodule=CotrainDataModule(recipe))
    for batch in batches_of(CotrainDataModule(recipe), 7):
        assert set(batch["dataset_index"].tolist()) == set(range(len(entries)))

    killed = {"name": "killed", "signal": [signal.SIGKILL, 3]}
    resumed = {"name": "resumed", "resume": str(tmp_path / "killed/step=2.ckpt")}
    for run, code, steps in [(killed, -signal.SIGKILL, range(3)), (resumed, 0, range(2, 7))]:
        settings = {"recipe": recipe | {"num_workers": int(run is resumed)}, "flags": flags | {"devices": 2}}
        (path := tmp_path / "runs.json").write_text(json.dumps([run | settings]))
        with Job(PROGRAMS / "fit_on_ranks.py", path) as job:
            ended, output = job.finish()
        assert ended == code, output
        first, second = (json.loads((tmp_path / f"{run['name']}-{rank}.json").read_text()) for rank in (0, 1))
        seen = {int(step): samples + second["steps"][step] for step, samples in first["steps"].items()}
        assert seen == {step: whole.steps[step] for step in steps}
    assert first["weight"] == pytest.approx(whole.weight.item(), abs=1e-12)
