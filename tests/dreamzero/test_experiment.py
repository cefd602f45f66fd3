"""DreamZero's own experiment from its launch line, and its policy on what that saved."""

import asyncio
import io
import json
import shutil
from contextlib import redirect_stderr
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cotrain import CotrainError, CotrainStream
from cotrain.integrations.dreamzero import DreamZeroPolicy
from tests.dreamzero.running import launched, observation
from tests.stream.launching import free_port
from tests.stream.recording import digests

RUN = [
    *("per_device_train_batch_size=2", "gradient_accumulation_steps=2", "max_steps=4", "save_steps=2"),
    *("logging_steps=2", "eval_strategy=steps", "learning_rate=1e-2"),
]


@pytest.fixture(scope="module", params=["lora", "full"])
def run(request, line, recipe, tmp_path_factory):
    tuning = [f"train_architecture={request.param}", f"save_lora_only={request.param == 'lora'}"]
    words, folder = [*line("5B"), *RUN, *tuning, f"+recipe={recipe}"], tmp_path_factory.mktemp("run")
    with redirect_stderr(io.StringIO()) as printed:
        samples = launched(*words, f"output_dir={folder}")
    assert "cr5: DreamZero's own server has no prompt" in printed.getvalue()
    return words, folder, samples


def test_it_trains_on_the_stream_and_validates(run, recipe, record_property):
    _, folder, samples = run
    stream = CotrainStream(recipe, batch_size=4, has_real_action_as_column=True)
    batch = stream.sample_at(range(16))
    assert samples == digests(batch)
    assert set(batch["dataset_index"].tolist()) == {0, 1, 2}
    rows = [row for row in json.loads((folder / "trainer_state.json").read_text())["log_history"] if "eval_loss" in row]
    assert rows[1]["eval_loss"] < rows[0]["eval_loss"]
    assert {"eval_cr5_action_loss", "eval_droid_mini_loss", "eval_human_dynamics_loss"} < rows[0].keys()
    assert "oxe_droid" in json.loads((folder / "checkpoint-2/experiment_cfg/metadata.json").read_text())
    record_property("figures", [row["eval_loss"] for row in rows])


def test_it_resumes_to_the_same_weights(run, tmp_path):
    words, folder, samples = run
    shutil.copytree(folder / "checkpoint-2", tmp_path / "checkpoint-2")
    assert launched(*words, f"output_dir={tmp_path}") == samples[8:]
    weights = [load_file(Path(one, "checkpoint-4/model.safetensors")) for one in (tmp_path, folder)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


async def asked_through_its_server(policy, observed):
    """After a reset."""
    from eval_utils.policy_client import WebsocketClientPolicy
    from eval_utils.policy_server import PolicyServerConfig, WebsocketPolicyServer

    def ask():
        client = WebsocketClientPolicy("127.0.0.1", port)
        client.reset({})
        with client._ws:
            return {name: part.copy() for name, part in client.infer(observed).items()}

    server = WebsocketPolicyServer(policy, PolicyServerConfig(image_resolution=None), "127.0.0.1", port := free_port())
    serving = asyncio.create_task(server.run())
    await asyncio.sleep(1)  # it listens by then
    try:
        return await asyncio.to_thread(ask)
    finally:
        serving.cancel()
        await asyncio.wait([serving])  # or the loop's end would cancel the server's closing too, and hang


def test_it_serves_a_robot_that_dreamzero_does_not_know(run, recipe):
    policy, processor = DreamZeroPolicy.from_checkpoint(run[1], "cr5"), CotrainStream(recipe).processor("cr5")
    actions = []
    for frames in (1, 9, 4):
        actions.append(policy.infer(observation(frames)))
        expected = processor.decode(policy.outputs["action_pred"][0].float(), observation(frames))
        torch.testing.assert_close(actions[-1], expected, rtol=0, atol=0)
        assert processor.flat_action(actions[-1]).shape == (24, 7)
    assert policy.model.action_head.current_start_frame == 7
    answer = asyncio.run(asked_through_its_server(policy, observation(9)))
    torch.testing.assert_close(
        answer, processor.decode(policy.outputs["action_pred"][0].float(), observation(9)), rtol=0, atol=0
    )
    assert policy.model.action_head.current_start_frame == 3
    with pytest.raises(CotrainError, match="1, 4 or 9 frames"):
        policy.infer(observation(2))


def test_adapters_are_served_on_the_weights_that_they_were_trained_on(line, recipe, tmp_path):
    words = [*line("5B"), *RUN, f"+recipe={recipe}", "max_steps=1", "warmup_ratio=0", "eval_strategy='no'"]
    launched(*words, "train_architecture=full", f"output_dir={tmp_path}/base")
    deferred = [
        "++action_head_cfg.config.skip_component_loading=true",
        "++action_head_cfg.config.defer_lora_injection=true",
    ]
    launched(
        *words,
        *deferred,
        "save_lora_only=true",
        f"pretrained_model_path={tmp_path}/base",
        f"output_dir={tmp_path}/lora",
    )
    served = DreamZeroPolicy.from_checkpoint(tmp_path / "lora/checkpoint-1").model.action_head.model
    for run, name in [("base", "patch_embedding.weight"), ("lora/checkpoint-1", "action_decoder.layer1.W")]:
        (saved,) = (
            value
            for key, value in load_file(tmp_path / run / "model.safetensors").items()
            if key.endswith(f"model.{name}")
        )
        assert torch.equal(served.get_parameter(name), saved.bfloat16())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["+recipe_overrides.window.block_steps=12"], "window.block_steps is 12, but action_horizon is 24"),
        (["+fixes.text_length=false"], "did you mean 'text_lengths'"),
        (["relative_action_per_horizon=true"], "by the recipe it is False"),
        (["+fixes.no_grad=false"], "fails in evaluation"),
    ],
)
def test_a_launch_line_that_cannot_work_is_refused(line, recipe, tmp_path, words, message):
    with pytest.raises(SystemExit, match=message):
        launched(*line("5B"), *RUN, f"+recipe={recipe}", f"output_dir={tmp_path}", *words)
    assert not list(tmp_path.iterdir())
