"""The real lerobot-train loop, with policies that are shrunk and have random weights."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cotrain import CotrainError, Processor
from tests.lerobot.conftest import CAMERAS, needs_lerobot, recording

pytestmark = needs_lerobot

PROGRAM = Path(__file__).parents[1] / "programs/lerobot_train.py"
ACT = {
    "type": "act",
    "pretrained_backbone_weights": None,
    "dim_model": 32,
    "n_heads": 2,
    "dim_feedforward": 32,
    "chunk_size": 8,
    "n_action_steps": 4,
}
VAE = {
    "base_dim": 4,
    "decoder_base_dim": 4,
    "z_dim": 48,
    "dim_mult": [1, 1, 1, 1],
    "num_res_blocks": 1,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
    "latents_mean": [0.0] * 48,
    "latents_std": [1.0] * 48,
}
TEXT = {"vocab_size": 512, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}


def train(folder, recipe, *words, policy=None, ranks=1, kill_at=None):
    """The samples that it took, by position."""
    record = folder / "record.jsonl"
    record.unlink(missing_ok=True)
    if policy:
        settings = policy | {"device": "cpu", "push_to_hub": False}
        words += tuple(
            f"--policy.{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in settings.items()
        )
        words += ("--batch_size=2", "--save_freq=2", "--log_freq=1", "--trackio.push_to_hub=false")
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] * (ranks > 1)
    environment = os.environ | {
        "RECORD": str(record),
        "TRACKIO_DIR": str(folder / "trackio"),
        "KILL_AT": str(kill_at),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, *launcher, PROGRAM, "--recipe", recipe, *words]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert bool(done.returncode) == bool(kill_at), done.stderr[-4000:]
    return {position: rest for position, *rest in map(json.loads, record.read_text().splitlines())}, done.stderr


def check_serving(checkpoint):
    """Two chunks of the first robot, whose actions are relative to the step before."""
    from lerobot.policies import make_pre_post_processors

    from cotrain.integrations.lerobot import LeRobotPolicy

    robot, processor = (
        LeRobotPolicy.from_checkpoint(checkpoint, "arm"),
        Processor.from_checkpoint(checkpoint / "pretrained_model", "arm"),
    )
    frames, state, _ = recording(9, 8, 6)
    seen = [
        dict.fromkeys(CAMERAS, frame) | {"observation.state": row, "task": "Wave"}
        for frame, row in zip(frames, state, strict=True)
    ]
    given = np.array([robot.step(one)["arm"] for one in seen])
    robot.reset()
    with torch.inference_mode():
        selected = torch.cat([robot.policy.select_action(robot.inputs(one)) for one in seen])
    expected = [processor.decode(selected[first : first + 4], seen[first])["arm"] for first in (0, 4)]
    np.testing.assert_allclose(given, np.concatenate(expected), atol=1e-6)
    torch.testing.assert_close(
        robot.inputs(seen[0])["observation.state"], processor.encode(seen[0])["state"][:, 0, :14]
    )

    _, postprocessor = make_pre_post_processors(robot.policy.config, checkpoint / "pretrained_model")
    with pytest.raises(CotrainError, match="LeRobotPolicy"):
        postprocessor(selected[:1])


def test_act_is_killed_on_two_ranks_and_resumes_exactly(tmp_path, mixture):
    whole, _ = train(tmp_path, mixture, "--steps=4", "--output_dir=whole", policy=ACT, ranks=2)
    assert sorted(whole) == list(range(16))
    assert {dataset for dataset, _ in whole.values()} == {0, 1, 2, 3}
    train(tmp_path, mixture, "--steps=4", "--output_dir=cut", policy=ACT, ranks=2, kill_at=12)
    rest, _ = train(
        tmp_path,
        mixture,
        "--resume=true",
        "--config_path=cut/checkpoints/last/pretrained_model/train_config.json",
        ranks=2,
    )
    assert rest == {position: whole[position] for position in range(8, 16)}
    weights = [
        load_file(tmp_path / run / "checkpoints/last/pretrained_model/model.safetensors") for run in ("whole", "cut")
    ]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    check_serving(tmp_path / "cut/checkpoints/last")


def test_fine_tuning_keeps_the_statistics_and_evaluates(tmp_path, mixture):
    train(tmp_path, mixture, "--steps=1", "--output_dir=first", policy=ACT)
    fewer = json.loads(mixture.read_text())
    fewer["datasets"] = [fewer["datasets"][0] | {"path": str(mixture.parent / "arm"), "episodes": [1, 2]}]
    (tmp_path / "fewer.yaml").write_text(json.dumps(fewer))
    words = "--steps=1", "--output_dir=second", "--eval_steps=1", "--dataset.eval_split=0.1"
    _, log = train(tmp_path, "fewer.yaml", *words, policy={"path": "first/checkpoints/last/pretrained_model"})
    assert "eval_loss=" in log
    (tmp_path / "first").rename(tmp_path / "moved")
    words = "--resume=true", "--steps=2", "--config_path=second/checkpoints/last/pretrained_model/train_config.json"
    assert sorted(train(tmp_path, "fewer.yaml", *words)[0]) == [2, 3]
    first, second = (
        json.loads((tmp_path / run / "checkpoints/last/pretrained_model/cotrain_state.json").read_text())
        for run in ("moved", "second")
    )
    assert first["processors"]["arm"]["statistics"] == second["processors"]["arm"]["statistics"]


@pytest.fixture
def wan(tmp_path, tokenizer, monkeypatch):
    """A narrow VAE and text encoder, in a folder that stands where the Hub's name would lead."""
    from diffusers import AutoencoderKLWan
    from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

    folder = tmp_path / "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
    AutoencoderKLWan(**VAE).save_pretrained(folder / "vae")
    UMT5EncoderModel(UMT5Config(**TEXT)).save_pretrained(folder / "text_encoder")
    PreTrainedTokenizerFast(tokenizer_file=f"{tokenizer}/tokenizer.json", pad_token="<pad>").save_pretrained(
        folder / "tokenizer"
    )
    monkeypatch.chdir(tmp_path)
    return str(folder / "tokenizer")


def shrunk(policy, tokenizer):
    common = {
        "type": policy,
        "dtype": "float32",
        "action_dim": 14,
        "proprio_dim": 14,
        "n_action_steps": 4,
        "num_inference_steps": 1,
    }
    layers = {"num_layers": 1, "ffn_dim": 24, "freq_dim": 8, "text_dim": 16}
    if policy == "longwam":
        video = layers | {"num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 48, "out_channels": 48}
        parts = {"video_config": video, "vae_config": VAE, "text_encoder_config": TEXT, "tokenizer_name": tokenizer}
        return (
            common
            | parts
            | {
                "camera_keys": CAMERAS,
                "camera_size": [32, 32],
                "action_hidden_dim": 16,
                "action_ffn_dim": 16,
                "imagine_steps": 1,
            }
        )
    from lerobot.policies.fastwam.configuration_fastwam import default_action_dit_config, default_video_dit_config

    layers |= {"eps": 0.001, "hidden_dim": 24, "num_heads": 2, "attn_head_dim": 12}
    experts = {
        "video_dit_config": default_video_dit_config(14) | layers,
        "action_dit_config": default_action_dit_config(14) | layers,
    }
    return common | experts | {"image_size": [32, 64], "tokenizer_model_id": tokenizer}


@pytest.mark.parametrize("policy", ["fastwam", "longwam"])
def test_world_action_policies_train_on_the_mixture(tmp_path, mixture, wan, policy):
    samples, log = train(tmp_path, mixture, "--steps=6", "--output_dir=run", policy=shrunk(policy, wan))
    assert {dataset for dataset, _ in samples.values()} == {0, 1, 2, 3}
    assert "loss:nan" not in log
    assert all(
        one.isfinite().all()
        for one in load_file(tmp_path / "run/checkpoints/last/pretrained_model/model.safetensors").values()
    )
    check_serving(tmp_path / "run/checkpoints/last")
