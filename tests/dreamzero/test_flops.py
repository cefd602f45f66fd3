"""The work in a training step of the full-size models. Their modules are on the meta device, and compute nothing."""

from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from cotrain.integrations.dreamzero import apply_fixes
from cotrain.integrations.dreamzero.encoders import leaving_out
from cotrain.recipe.loading import CONFIGS, load_mixture
from tests.dreamzero.narrow import WAN22, composed, module

LINE = f"""
    {WAN22} data=dreamzero/droid_relative_wan22 train_architecture=full num_frames=33 action_horizon=24 max_chunk_size=4
    num_frame_per_block=2 num_action_per_block=24 num_state_per_block=1
    ++action_head_cfg.config.skip_component_loading=true
""".split()
PARTS = {"text_encoder": "forward", "image_encoder": "encode_image", "vae": "encode", "model": "forward"}


def counted(function, name, flops):
    """Takes and gives tensors on the CPU. The same shapes cost the same, so each is counted once."""
    known = {}

    def call(*args, **kwargs):
        if (shape := args[0].shape) not in known:
            args, kwargs = tree_map_only(
                torch.Tensor,
                lambda one: one.to("meta", torch.float32 if one.is_floating_point() else None),
                (args, kwargs),
            )
            with FlopCounterMode(display=False) as counter:
                known[shape] = function(*args, **kwargs), counter.get_total_flops()
        outputs, count = known[shape]
        flops[name] += count
        return tree_map_only(torch.Tensor, lambda one: torch.zeros_like(one, device="cpu"), outputs)

    return call


def full_size_model(flops, line=LINE):
    from hydra.utils import instantiate

    config = composed(line).model
    head_config = config.config.action_head_cfg.config
    with leaving_out(["text_encoder", "image_encoder", "vae", "diffusion_model"], head_config):
        model = instantiate(config)
    model.action_head.register_parameter("for_dtype_and_device", torch.nn.Parameter(torch.zeros(())))
    clip = module("modules.wan_video_image_encoder")
    make_clip = clip._clip  # which would put it on the CPU
    for name, method in PARTS.items():
        with (
            torch.device("meta"),
            mock.patch.object(clip, "_clip", lambda *args, **kwargs: make_clip(*args, **kwargs | {"device": "meta"})),
        ):
            part = instantiate(head_config["diffusion_model_cfg" if name == "model" else f"{name}_cfg"])
        setattr(part, method, counted(getattr(part, method), name, flops))
        setattr(model.action_head, name, part.eval())
    model.action_head.image_encoder.transforms.transforms[-1] = torch.nn.Identity()  # it looks at values
    model.action_head._vae_device_ready = True
    return model


def numbers():
    ones = torch.ones(1, 512, dtype=torch.long)
    batch = {"text": ones, "text_attention_mask": ones, "embodiment_id": ones[0, :1], "has_real_action": ones[:, :1]}
    batch |= {"state": torch.zeros(1, 4, 64), "action": torch.zeros(1, 96, 32), "action_mask": torch.ones(1, 96, 32)}
    batch |= {"frame_mask": torch.ones(1, 33, dtype=torch.bool)}
    return batch


def test_the_stores_save_a_third_of_a_step(dreamzero, record_property):
    model = full_size_model(flops := Counter())
    images = {"images": torch.zeros(1, 33, 160, 320, 3, dtype=torch.uint8)}
    text = {"text_embedding": torch.zeros(1, 512, 4096)}
    latents = {"latents": torch.zeros(1, 48, 9, 10, 20), "latents.clip_features": torch.zeros(1, 257, 1280)}

    def step(inputs, **fixes):
        flops.clear()
        apply_fixes(model, **fixes)
        with torch.no_grad():
            model(numbers() | inputs)
        record_property("TFLOP", {name: count / 1e12 for name, count in flops.items()})
        return flops.total() + 2 * flops["model"]  # backward is twice forward

    before = step(images, skip_unused_vae=False)
    assert before / step(images | text) >= 1.25
    assert before / step(latents | text) >= 1.5
    assert list(flops) == ["model"]


@pytest.mark.parametrize(("mixture", "least"), [("cotrain_by_shape", 1.2), ("cotrain_no_waste", 1.6)])
def test_shapes_of_their_own_save_the_14b_transformers_work(dreamzero, monkeypatch, record_property, mixture, least):
    monkeypatch.setenv("DATA", "/data")
    model = full_size_model(flops := Counter(), ["data=dreamzero/droid_relative", *LINE[2:], "frame_seqlen=880"])
    apply_fixes(model)

    def work(video):
        latents = torch.zeros(1, 16, 9, video.height // 8, video.width // 8)
        stored = {"latents": latents, "latents.first_frame": torch.zeros(1, 20, *latents.shape[2:])}
        stored |= {"latents.clip_features": torch.zeros(1, 257, 1280), "text_embedding": torch.zeros(1, 512, 4096)}
        flops.clear()
        with torch.no_grad():
            model(numbers() | stored)
        return 3 * flops["model"] / 1e12

    def mean_work(name):
        recipe = load_mixture(CONFIGS / f"mixtures/{name}.yaml")
        weights = [entry.weight or entry.schedule[0] for entry in recipe.datasets]
        return sum(
            weight * work(recipe.for_entry(entry).video) for weight, entry in zip(weights, recipe.datasets, strict=True)
        ) / sum(weights)

    before, after = mean_work("cotrain"), mean_work(mixture)
    record_property("TFLOP", (before, after))
    assert before / after >= least
