"""The fixes, on DreamZero's own model."""

from unittest import mock

import pytest
import torch

from cotrain import CotrainError, CotrainStream
from cotrain.integrations.dreamzero import Fixes, apply_fixes
from tests.dreamzero.narrow import CANVAS, composed
from tests.dreamzero.running import ROUNDING, run

NONE = dict.fromkeys(Fixes.model_fields, False)


@pytest.fixture(scope="module", params=["5B", "14B"])
def size(request):
    return request.param


@pytest.fixture(scope="module")
def model(line, size):
    from hydra.utils import instantiate

    return instantiate(composed(line(size)).model)


@pytest.fixture(scope="module")
def samples(recipe, size):
    """DROID, a short window of `cr5`, and video without actions."""
    stream = CotrainStream(recipe, video=CANVAS[size], has_real_action_as_column=True)
    return stream.sample("droid_mini", 0, 10), stream.sample("cr5", 2, 20), stream.sample("human", 0, 0)


def test_a_samples_loss_does_not_depend_on_its_batch_mates(model, samples, record_property):
    alone = torch.cat([run(model, sample)["losses"] for sample in samples])
    together = run(model, *samples)
    torch.testing.assert_close(together["losses"], alone, rtol=ROUNDING, atol=0)
    torch.testing.assert_close(together["loss"], alone.mean(), rtol=ROUNDING, atol=0)
    cut = run(model, *samples, text_lengths=False)["losses"]
    record_property("figures", (alone.tolist(), together["losses"].tolist(), cut.tolist()))
    assert abs(cut[0] / alone[0] - 1) > 2 * ROUNDING


def test_video_without_actions_does_not_dilute_the_logged_action_loss(model, samples):
    droid, _, human = samples
    ratios = [
        run(model, droid, human, masked_losses=on)["action_loss"] / run(model, droid, masked_losses=on)["action_loss"]
        for on in (True, False)
    ]
    assert [ratio.item() for ratio in ratios] == pytest.approx([1, 0.5], rel=ROUNDING)
    assert "action_loss" not in run(model, human)


@pytest.mark.parametrize("masked", [True, False])
def test_padded_frames_own_targets_do_not_count(model, samples, masked, record_property):
    short, scheduler = samples[1], type(model.action_head.scheduler)
    first_padded, target = (int(short["frame_mask"].sum()) + 3) // 4, scheduler.training_target
    assert first_padded < 9

    def spoiled(self, clean, noise, timestep):
        values = target(self, clean, noise, timestep)
        if values.ndim == 5:
            values[:, first_padded:] += 10
        return values

    before = run(model, short, masked_losses=masked)["loss"]
    with (
        mock.patch.object(scheduler, "training_target", spoiled),
        mock.patch(f"{apply_fixes.__module__}._check_recognised"),
    ):
        after = run(model, short, masked_losses=masked)["loss"]
    assert (after == before) == masked
    record_property("figures", (before.item(), after.item()))


def test_with_nothing_masked_the_loss_is_dreamzeros_own(model, samples):
    full = samples[0] | {"action_mask": torch.ones_like(samples[0]["action_mask"])}
    ours, theirs = run(model, full), run(model, full, **NONE)
    torch.testing.assert_close({key: ours[key] for key in theirs}, dict(theirs))


def test_it_runs_under_no_grad_only_with_that_fix(model, samples):
    expected = run(model, samples[0])["loss"]
    with torch.no_grad():
        torch.testing.assert_close(run(model, samples[0])["loss"], expected, rtol=ROUNDING, atol=0)
        with pytest.raises((AttributeError, TypeError), match="tuple"):
            run(model, samples[0], no_grad=False)


def test_the_second_vae_pass_is_left_out_only_where_it_is_unused(model, samples, size):
    losses, passes, vae = [], [], model.action_head.vae
    for skip in (True, False):
        with mock.patch.object(vae, "encode", wraps=vae.encode) as encode:
            losses.append(run(model, samples[0], skip_unused_vae=skip)["loss"])
        passes.append(encode.call_count)
    assert passes == [1 if size == "5B" else 2, 2]
    assert losses[0] == losses[1]


def test_a_changed_dreamzero_is_refused_until_the_fix_is_off(model):
    with mock.patch.object(type(model.action_head), "encode_prompt", lambda *_: None):
        with pytest.raises(CotrainError, match=r"encode_prompt.*\+fixes.text_lengths=false on"):
            apply_fixes(model)
        apply_fixes(model, text_lengths=False)
