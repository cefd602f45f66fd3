"""Ranks as real processes on loopback, against one uninterrupted process."""

import json
import signal
from contextlib import ExitStack

import pytest
import torch

from cotrain import CotrainDataModule
from tests.painted import SMALL, painted_dataset
from tests.stream.damage import cut, video_of
from tests.stream.launching import PROGRAMS, Job, free_port, torchrun
from tests.stream.recording import Recorder, batches_of, stream_of, trainer_with

FIT = PROGRAMS / "fit_on_ranks.py"
FLAGS = {"max_steps": 10, "accumulate_grad_batches": 2}
TWO_RANKS = FLAGS | {"devices": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def recipe(folder, roots, tokenizer):
    """One episode's video is cut. The held-out sets have three windows and one."""
    arm = painted_dataset(folder / "arm", lengths=(40, 40, 90, 20), cameras=2)
    cut(video_of(arm, 2))
    return SMALL | {
        "datasets": [{"path": str(root), "validation_episodes": [1]} for root in (arm, roots[1])],
        "tokenizer": tokenizer,
        "video": SMALL["video"] | {"augment": True, "crop": 0.9},
        "global_batch_size": 4,
        "batches_per_epoch": 6,
        "num_workers": 1,
    }


@pytest.fixture(scope="module")
def whole(recipe):
    model = Recorder()
    trainer_with(**FLAGS).fit(model, datamodule=CotrainDataModule(recipe, num_workers=0))
    return model


def runs_file(folder, *runs):
    path = folder / f"{runs[0]['name']}.json"
    path.write_text(json.dumps(runs))
    return path


def fit_job(folder, **run):
    with Job(FIT, runs_file(folder, run)) as job:
        return job.finish()


def reports(folder, name):
    return [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(2)]


def interleaved(first, second):
    """Two ranks' samples, in batches of two, as global batches."""
    assert len(first) == len(second)
    return [sample for at in range(0, len(first), 2) for rank in (first, second) for sample in rank[at : at + 2]]


def check_steps(ranks, whole, steps):
    first, second = (rank["steps"] for rank in ranks)
    assert list(first) == list(second) == list(map(str, steps))
    assert [interleaved(first[step], second[step]) for step in first] == [whole.steps[step] for step in steps]


@pytest.fixture(scope="module")
def killed(folder, recipe):
    """The last checkpoint of a run that was killed one step after it, in the middle of an epoch."""
    code, output = fit_job(folder, name="killed", recipe=recipe, flags=TWO_RANKS, signal=[signal.SIGKILL, 5])
    assert code == -signal.SIGKILL, output
    return folder / "killed" / "step=4.ckpt"


@pytest.fixture(scope="module")
def nodes(folder, recipe, killed):
    """Two torchrun nodes, each with its own cache: a fresh run, then the killed one resumed."""
    flags, port = FLAGS | {"devices": 1, "num_nodes": 2, "strategy": "ddp"}, free_port()
    path = runs_file(
        folder,
        {"name": "nodes", "recipe": recipe, "flags": flags},
        {"name": "resumed", "recipe": recipe | {"num_workers": 2}, "flags": flags, "resume": str(killed)},
    )
    with ExitStack() as stack:
        commands = [torchrun(port, "--nnodes=2", f"--node-rank={node}", FIT, path) for node in range(2)]
        jobs = [
            stack.enter_context(Job(*one, COTRAIN_CACHE=folder / f"cache-{node}")) for node, one in enumerate(commands)
        ]
        for code, output in map(Job.finish, jobs):
            assert code == 0, output
    return reports(folder, "nodes")


def test_default_ddp_ranks_take_the_halves_of_each_global_batch(folder, killed, whole):
    check_steps(reports(folder, "killed"), whole, range(5))


def test_a_killed_run_resumes_on_one_rank(recipe, killed, whole):
    assert torch.load(killed, weights_only=True)["CotrainDataModule"]["position"] == 32
    model = Recorder()
    trainer_with(**FLAGS).fit(model, datamodule=CotrainDataModule(recipe, num_workers=1), ckpt_path=killed)
    assert model.steps == {step: whole.steps[step] for step in range(4, 10)}
    assert model.weight.item() == pytest.approx(whole.weight.item(), abs=1e-12)


def test_a_killed_run_resumes_on_two_ranks(folder, nodes, whole):
    ranks = reports(folder, "resumed")
    check_steps(ranks, whole, range(4, 10))
    assert ranks[0]["weight"] == pytest.approx(whole.weight.item(), abs=1e-12)


def test_two_nodes_give_the_stream_of_one(nodes, whole):
    check_steps(nodes, whole, range(10))


def test_statistics_are_computed_once_without_a_shared_disk(folder, nodes):
    assert [rank["measured"] for rank in nodes] == [2, 0]  # two embodiments
    assert [bool(list(folder.glob(f"cache-{node}/statistics*/*.npz"))) for node in range(2)] == [True, True]  # sent


def test_each_rank_reports_a_cut_video_once_in_each_run(folder, nodes):
    for rank in (*nodes, *reports(folder, "resumed")):
        (warning,) = [warning for warning in rank["warnings"] if "skipping" in warning]
        assert warning.startswith("arm, episode 2:")
        assert str(video_of(folder / "arm", 2)) in warning


def test_validation_counts_each_window_once_over_ranks(nodes, whole):
    seen = nodes[0]["evaluated"] + nodes[1]["evaluated"]
    assert sorted(window for window in seen if window[2] >= 0) == sorted(whole.evaluated)
    assert [1, 1, -1, -1] in nodes[1]["evaluated"]  # the set smaller than the world
    for rank in nodes:
        assert rank["metrics"] == pytest.approx({"start/dataloader_idx_0": 13, "start/dataloader_idx_1": 1})


def test_the_monitor_adds_up_the_ranks(recipe, nodes):
    datasets = torch.cat([batch["dataset_index"] for batch in batches_of(CotrainDataModule(recipe), 20)])
    for rank in nodes:
        assert rank["monitor"]["data/position"] == 80
        assert rank["monitor"]["data/share/hand"] == pytest.approx(datasets.double().mean().item())
        assert rank["monitor"]["data/skips"] == nodes[0]["monitor"]["data/skips"] > 0


def test_ddp_spawn_takes_a_data_module_that_was_already_used(folder, recipe, whole):
    flags = TWO_RANKS | {"strategy": "ddp_spawn"}
    code, output = fit_job(folder, name="spawned", recipe=recipe, flags=flags, set_up_first=True)
    assert code == 0, output
    check_steps(reports(folder, "spawned"), whole, range(10))


def test_ctrl_c_leaves_no_process(folder, recipe):
    long_epochs = recipe | {"batches_per_epoch": 1000}
    code, output = fit_job(folder, name="stopped", recipe=long_epochs, flags=TWO_RANKS, signal=[signal.SIGINT, 2])
    assert code == 1, output
    assert json.loads((folder / "stopped-0.json").read_text())["workers"] == 0


def test_with_half_the_videos_cut_the_run_stops_and_says_why(tmp_path, recipe):
    root = painted_dataset(tmp_path / "arm", lengths=[20] * 8)
    for episode in range(1, 8, 2):
        cut(video_of(root, episode))
    code, output = fit_job(tmp_path, name="half", recipe=recipe | {"datasets": [str(root)]}, flags=TWO_RANKS)
    assert code != 0
    assert "arm: 2 episode(s) have proved bad, and on_error.max_skip_fraction (0.01) allows 1" in output


@pytest.fixture(scope="module")
def loops(folder, recipe):
    (folder / "loop.json").write_text(json.dumps(recipe))
    with Job(*torchrun(free_port(), "--nproc-per-node=2", PROGRAMS / "loop_on_ranks.py", folder / "loop.json")) as job:
        code, output = job.finish()
    assert code == 0, output
    return reports(folder, "loop")


def test_plain_torchrun_shards_and_resumes(recipe, loops):
    expected = stream_of(CotrainDataModule(recipe), 8)
    assert interleaved(*(rank["without a group"] for rank in loops)) == expected
    assert interleaved(*(rank["first"] + rank["resumed"] for rank in loops)) == expected


def test_what_would_put_ranks_out_of_step_is_an_error_on_each(loops):
    for rank in loops:
        assert "made before the 2 ranks were started" in rank["early loader"]
        assert "Rank 1 has another stream" in rank["own seeds"]
        assert "seed: 0 -> 1" in rank["own seeds"]
        assert "batch_size: 1 -> 2" in rank["own batch sizes"]
        assert "seed: 0 -> 1" in rank["own seeds, sharded by hand"]
        assert "position: 0 -> 8" in rank["own states"]
        assert "weights: " in rank["own weights"]
        assert "absent.json" in rank["no statistics"]
        assert "MemoryError" in rank["crash"]


def test_a_rank_may_make_a_stream_alone(recipe, loops):
    expected = stream_of(CotrainDataModule(recipe, num_workers=0), 1)
    assert loops[0]["alone"] == expected[:2]
    assert interleaved(*(rank["together again"] for rank in loops)) == expected
    assert all("seed: 0 -> 1" in rank["own seeds again"] for rank in loops)
