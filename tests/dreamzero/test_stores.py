"""DreamZero's model and experiment on stores that its own encoders made."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from cotrain import CotrainError, CotrainStream
from cotrain.integrations.dreamzero import DreamZeroPolicy
from cotrain.integrations.dreamzero.encoders import Encoders
from cotrain.precompute import precompute_latents, precompute_text
from cotrain.recipe.loading import load_mixture
from tests.dreamzero.narrow import CANVAS, HEAD, composed
from tests.dreamzero.running import ROUNDING, launched, observation, run


@pytest.fixture(scope="module")
def stored(request, line, recipe, tmp_path_factory):
    """The size, its launch line, a recipe of two short episodes, and its stores."""
    size, folder = request.param, tmp_path_factory.mktemp("stores")
    keys = json.loads(recipe.read_text())
    datasets = [{"path": keys["datasets"][1]["path"], "episodes": [0, 2]}]
    (path := folder / "mix.yaml").write_text(json.dumps(keys | {"datasets": datasets, "video": CANVAS[size]}))
    stores = {kind: str(folder / kind) for kind in ("text", "latents")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "narrow_encoders", SimpleNamespace(__spec__=None, own=Encoders(*line(size))))
        precompute_text(path, "narrow_encoders:own.text", stores["text"])
        precompute_latents(path, "narrow_encoders:own.latents", stores["latents"], every=1000)
    return SimpleNamespace(size=size, line=line(size), recipe=path, stores=stores)


@pytest.mark.parametrize("stored", ["14B", "5B"], indirect=True)
def test_the_stores_give_the_loss_of_its_own_encoders(stored, record_property):
    from hydra.utils import instantiate

    model = instantiate(composed(stored.line).model).bfloat16()  # as DeepSpeed has it in the shipped scripts
    recipe = load_mixture(stored.recipe, {"has_real_action_as_column": True})
    batch = CotrainStream(recipe, precomputed=stored.stores).sample_at(range(2))
    windows = zip(batch["episode_index"].tolist(), batch["frame_index"][:, 0].tolist(), strict=True)
    live = CotrainStream(recipe)
    expected = run(model, *(live.sample(0, *window) for window in windows))["losses"]
    for part in ("text_encoder", "image_encoder", "vae"):
        setattr(model.action_head, part, torch.nn.Module())
    losses = run(model, batch)["losses"]
    record_property("figures", (expected.tolist(), losses.tolist()))
    torch.testing.assert_close(losses, expected, rtol=ROUNDING, atol=0)
    other_latents = run(model, batch | {"latents": batch["latents"] + 1})["losses"]
    assert not torch.allclose(other_latents, expected, rtol=ROUNDING, atol=0)

    spoilt = {
        "lacks latents.clip_features": {key: value for key, value in batch.items() if key != "latents.clip_features"},
        "have 4 channels": batch | {"latents": batch["latents"][:, :4]},
        "are 8 wide": batch | {"text_embedding": batch["text_embedding"][..., :8]},
    }
    for message, other in spoilt.items():
        with pytest.raises(CotrainError, match=message):
            run(model, other)


@pytest.mark.parametrize("stored", ["5B"], indirect=True)
def test_the_experiment_needs_no_encoder_and_what_it_saves_is_served(stored, tmp_path):
    words = [*stored.line, f"+recipe={stored.recipe}", f"output_dir={tmp_path}/run", "train_architecture=full"]
    words += ["per_device_train_batch_size=2", "max_steps=1", "warmup_ratio=0"]
    words += [f"+recipe_overrides.precomputed.{kind}={address}" for kind, address in stored.stores.items()]
    config = composed(stored.line)
    with pytest.raises(SystemExit, match=r"(?s)another encoder.*size: \(32, 64\) -> \(64, 64\)"):
        launched(*words, f"{HEAD}.target_video_height=64")
    with pytest.raises(SystemExit, match=r"(?s)another encoder.*vae_pretrained_path"):
        launched(*words, f"vae_pretrained_path={config.text_encoder_pretrained_path}")

    with mock.patch("torch.load", wraps=torch.load) as load:
        assert len(launched(*words)) == 2
    assert not [call for call in load.call_args_list if str(call.args[0]).startswith(config.dit_version)]
    assert {key.split(".")[1] for key in load_file(tmp_path / "run/model.safetensors")} == {"model"}

    policy = DreamZeroPolicy.from_checkpoint(tmp_path / "run")
    own = torch.load(config.text_encoder_pretrained_path)["token_embedding.weight"]
    assert torch.equal(policy.model.action_head.text_encoder.token_embedding.weight, own.bfloat16())
    assert torch.from_numpy(policy.processor.flat_action(policy.infer(observation(1)))).isfinite().all()
