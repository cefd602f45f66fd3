import re
from pathlib import Path

import av
import pytest
import torch
from PIL import Image

from cotrain import CotrainDataModule, Processor
from cotrain.demo.trials import success_rate
from cotrain.example.model import WorldActionModel
from tests.painted import painted_dataset


def test_the_demo_trains_a_policy_that_needs_its_instruction_and_its_decoding(cotrain, monkeypatch):
    run = cotrain("demo", "--trials", 20, "num_workers=0")
    assert run.code == 0
    shares = dict(re.findall(r"^(\w+) +([\d.]+)%$", run.out, re.MULTILINE))
    assert list(shares) == ["one_arm", "two_arms", "human", "lapa", "dream"]
    assert all(float(share) > 0 for share in shares.values())
    trained, random = map(int, re.search(r"^Closed loop\D+(\d+)%\D+(\d+)%", run.out, re.MULTILINE).groups())
    assert trained >= 70
    assert random <= 10
    assert Image.open("cotrain-demo/batch.png").height > 1000
    with av.open("cotrain-demo/rollout.mp4") as video:
        assert video.streams.video[0].frames == 96

    predict = WorldActionModel.load_from_checkpoint("cotrain-demo/last.ckpt").predict
    processor = Processor.load("cotrain-demo/processors/one_arm")
    assert success_rate(processor, predict, trials=20) >= 0.7
    assert success_rate(processor, predict, trials=20, swaps_instruction=True) <= 0.1
    assert success_rate(processor, lambda inputs: predict(inputs | {"images": 0 * inputs["images"]}), trials=20) <= 0.3
    decode = processor.decode
    monkeypatch.setattr(processor, "decode", lambda action, state: decode(action, {k: 0 * v for k, v in state.items()}))
    assert success_rate(processor, predict, trials=20) <= 0.1

    batch = CotrainDataModule.from_yaml("cotrain-demo/mix.yaml").sample_at(range(16))
    assert set(batch["embodiment_id"].tolist()) == {17, 32, 27, 31}

    recipe = Path("cotrain-demo/mix.yaml")
    recipe.write_text(edited := recipe.read_text() + "seed: 7\n")
    assert "differs from the demo's recipe" in cotrain("demo").err
    assert recipe.read_text() == edited


def test_the_demo_keeps_out_of_a_folder_that_is_not_its_own(cotrain):
    Path("mix.yaml").write_text("datasets: [mine]")
    assert cotrain("demo", "-o", ".").code == 1
    assert [path.read_text() for path in Path().iterdir()] == ["datasets: [mine]"]


def test_fit_on_three_real_robots(cotrain, shared, recipe_file):
    robots = {"droid_mini": "oxe_droid", "gr1_sim": "gr1_unified", "cr5": None}
    entries = [{"path": shared / "datasets" / name, "embodiment": embodiment} for name, embodiment in robots.items()]
    full_size = {
        "window": {"blocks": 4, "block_steps": 24},
        "video": {"height": 352, "width": 640, "crop": 0.95, "augment": True},
    }
    run = cotrain("fit", recipe_file(*entries, batch_size=4, **full_size), "--steps", 3)
    assert run.code == 0
    assert "33 frames of 352x640" in run.out
    assert all(float(share) > 0 for share in re.findall(r"^\w+ +([\d.]+)%$", run.out, re.MULTILINE))


def test_a_resumed_fit_ends_with_the_same_weights(cotrain, tmp_path, recipe_file):
    path = recipe_file(
        painted_dataset(tmp_path / "data"), batch_size=2, validation={"fraction": 0.3}, batches_per_epoch=4
    )
    cotrain("fit", path, "--steps", 6, "-o", "whole")
    cotrain("fit", path, "--steps", 3, "-o", "halves")
    cotrain("fit", path, "--steps", 6, "--resume", "halves/last.ckpt")
    whole, halves = (torch.load(f"{name}/last.ckpt", weights_only=True) for name in ("whole", "halves"))
    assert halves["CotrainDataModule"]["position"] == 12
    torch.testing.assert_close(halves["state_dict"], whole["state_dict"])


def test_fit_keeps_an_earlier_run_and_refuses_what_cannot_continue_it(cotrain, tmp_path, recipe_file):
    path, checkpoint = recipe_file(painted_dataset(tmp_path / "data")), Path("cotrain-run/last.ckpt")
    cotrain("fit", path, "--steps", 2)
    first = checkpoint.read_bytes()
    assert "cotrain-run-2/last.ckpt" in cotrain("fit", path, "--steps", 1).out
    assert "another run's checkpoint" in cotrain("fit", path, "-o", "cotrain-run").err
    assert "2 steps already" in cotrain("fit", path, "--steps", 2, "--resume", checkpoint).err
    assert "max_action_dim 16" in cotrain("fit", path, "max_action_dim=16", "--resume", checkpoint).err
    (copy := checkpoint.with_name("earlier.ckpt")).write_bytes(first)
    assert "cotrain-run-3/last.ckpt" in cotrain("fit", path, "--steps", 3, "--resume", copy).out
    assert checkpoint.read_bytes() == first


@pytest.mark.parametrize(
    "key",
    [
        "images",
        "text",
        "state",
        "state_mask",
        "action_mask",
        "frame_mask",
        "embodiment_id",
        "is_lapa_instance",
        "has_real_action",
    ],
)
def test_the_example_model_uses(key, tmp_path, small_data):
    batch, model = small_data(painted_dataset(tmp_path)).sample(), WorldActionModel()
    changed = batch | {key: ~batch[key] if batch[key].dtype == torch.bool else batch[key] + 3}
    assert sum(model.losses(batch)) == sum(model.losses(batch)) != sum(model.losses(changed))


def test_bench_reports_its_figures(cotrain, tmp_path, recipe_file):
    path = recipe_file(painted_dataset(tmp_path / "data"), batch_size=4)
    figures = cotrain("bench", path, "--samples", 40, "--json").json
    assert figures["samples"] == 40
    assert all(
        figures[key] > 0 for key in ("samples_per_second", "cpu_ms_per_sample", "first_batch_s", "peak_memory_mb")
    )
    assert len(figures["cpu_ms_by_stage"]) == 3
    assert "decoding video" in cotrain("bench", path, "--samples", 1).out
