import pytest
import torch

from cotrain import CotrainError
from tests.lerobot.conftest import CAMERAS, LENGTHS, needs_lerobot
from tests.painted import RAW

pytestmark = needs_lerobot


def config_of(policy, **settings):
    from lerobot.policies.factory import make_policy_config

    return make_policy_config(policy, device="cpu", **settings)


def batches_of(recipe, config, **overrides):
    from cotrain.integrations.lerobot import PolicyBatches

    return PolicyBatches(recipe, config, **overrides)


@pytest.mark.parametrize("policy", ["act", "diffusion", "fastwam", "cosmos3_nano", "longwam"])
def test_each_item_is_lerobots(arm, policy):
    from lerobot.datasets import EpisodeAwareSampler, LeRobotDataset, LeRobotDatasetMetadata
    from lerobot.datasets.factory import resolve_delta_timestamps

    config = config_of(policy, **({"action_dim": 6, "proprio_dim": 6} if policy.endswith("wam") else {}))
    offsets = resolve_delta_timestamps(config, LeRobotDatasetMetadata("tests/arm", root=arm))
    theirs = LeRobotDataset("tests/arm", root=arm, delta_timestamps=offsets, return_uint8=True)
    ends = [theirs.meta.episodes[f"dataset_{end}_index"] for end in ("from", "to")]
    starts = sorted(EpisodeAwareSampler(*ends, drop_n_last_frames=getattr(config, "drop_n_last_frames", 0)))

    recipe = {"datasets": [{"path": arm, "embodiment": RAW}], "video": {"augment": False}, "num_workers": 0}
    batch = next(batches_of(recipe, config, batch_size=len(starts)))
    rows = (batch["episode_index"] * LENGTHS[0] + batch["frame_index"]).tolist()
    assert sorted(rows) == starts
    for nth, item in enumerate(map(theirs.__getitem__, rows)):
        flags = [key for key in item if key.endswith("_is_pad")]
        assert sorted(flags) == sorted(key for key in batch if key.endswith("_is_pad"))
        assert batch["task"][nth] == item["task"]
        for key in ("observation.state", "action", *flags):
            torch.testing.assert_close(batch[key][nth], item[key], atol=0, rtol=0)
        for key in CAMERAS:
            torch.testing.assert_close(batch[key][nth], item[key], atol=2, rtol=0)


def test_action_free_samples_add_no_action_loss(mixture):
    from lerobot.policies import make_policy

    config = config_of(
        "act",
        chunk_size=8,
        n_action_steps=8,
        pretrained_backbone_weights=None,
        dim_model=32,
        n_heads=2,
        dim_feedforward=32,
        use_vae=False,
    )
    batches = batches_of(mixture, config, batch_size=12)
    batch, policy = next(batches), make_policy(config, batches.meta).eval()
    is_human = batch["dataset_index"] == 3
    assert batch["action_is_pad"].all(dim=1).tolist() == is_human.tolist() != [False] * 12
    batch |= {key: batch[key] / 255 for key in CAMERAS}
    assert not batch[CAMERAS[1]][batch["dataset_index"] > 0].any()
    robots = {key: value[~is_human] for key, value in batch.items() if key != "task"}
    torch.testing.assert_close(policy(batch)[0], policy(robots)[0])


@pytest.mark.parametrize(
    ("policy", "settings", "phrase"),
    [
        ("cosmos3_nano", {}, "human: some samples have no action"),
        (
            "diffusion",
            {"do_mask_loss_for_padding": False, "horizon": 16, "n_action_steps": 8},
            "do_mask_loss_for_padding=true",
        ),
        ("fastwam", {}, "--policy.proprio_dim=14"),
        ("fastwam", {"use_relative_actions": True}, "already normalised"),
    ],
)
def test_refusals(mixture, policy, settings, phrase):
    with pytest.raises(CotrainError, match=phrase):
        batches_of(mixture, config_of(policy, **settings))


def test_a_lerobot_that_is_not_recognised_is_refused(mixture, monkeypatch):
    from cotrain.integrations.lerobot.training import main, script

    monkeypatch.setattr(script, "make_dataloaders", lambda cfg, datasets: None)
    with pytest.raises(CotrainError, match="in make_dataloaders"):
        main(["--recipe", str(mixture)])


def test_a_policy_keeps_its_cameras_and_widths(arm, mixture):
    def recipe(*views, path=arm):
        return {"datasets": [{"path": path, "embodiment": RAW | {"views": views}}], "video": {"height": 16}}

    side, hand = {"name": "side", "aliases": ["top"]}, {"name": "hand", "aliases": ["wrist"]}
    first = batches_of(recipe(side, hand), config_of("act"))
    batch = next(batches_of(recipe(hand), config_of("act"), earlier=first.features, num_workers=0))
    assert [(bool(batch[key].any()), batch[key].shape[2:]) for key in CAMERAS] == [(False, (16, 24)), (True, (16, 24))]
    with pytest.raises(CotrainError, match="was trained with 6"):
        batches_of(mixture, config_of("act", chunk_size=8, n_action_steps=8), earlier=first.features)

    pretrained = config_of("act")
    pretrained.input_features = dict.fromkeys(
        ["observation.images.side", "observation.images.hand"],
        config_of("fastwam").image_features["observation.images.image"],
    )
    assert batches_of(recipe(side, hand), pretrained).features.cameras == list(pretrained.input_features)
