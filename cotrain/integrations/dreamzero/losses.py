"""DreamZero's flow-matching loss, as a mean over what is real in each sample."""

from collections.abc import Mapping
from typing import NamedTuple

from einops import reduce
from torch import Tensor, cat

FRAMES_PER_LATENT = 4


class Velocities(NamedTuple):
    """Of video, [B, latent frames, C, H, W]; or of actions, [B, A, width]."""

    predicted: Tensor
    target: Tensor
    weights: Tensor  # [B, latent frames] or [B, A]: by noise level


def masked_losses(video: Velocities, action: Velocities | None, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`losses` [B] has each sample's own, and `loss` is their mean, so it is the same however a step is cut up.

    `dynamics_loss` and `action_loss` are for the logs. The second is over the samples with actions, if there are any.
    """
    video_losses = _means(video, real_latents(batch["frame_mask"]))
    losses, logged = video_losses, {"dynamics_loss": video_losses.mean()}
    if action:
        real = batch["action_mask"].bool() & batch["has_real_action"].bool().reshape(-1, 1, 1)
        action_losses, has_actions = _means(action, real), real.flatten(1).any(dim=1)
        losses = losses + action_losses
        if has_actions.any():
            logged["action_loss"] = action_losses[has_actions].mean()
    return {"loss": losses.mean(), "losses": losses, **logged}


def real_latents(frame_mask: Tensor) -> Tensor:
    """bool [B, T] to [B, latent frames]. The first frame has a latent to itself; any other needs all its frames."""
    later = reduce(frame_mask[:, 1:], "b (latent frame) -> b latent", "all", frame=FRAMES_PER_LATENT)
    return cat([frame_mask[:, :1], later], dim=1)


def _means(velocities: Velocities, real: Tensor) -> Tensor:
    """[B]: the weighted squared error, over the real entries."""
    errors = (velocities.predicted.float() - velocities.target.float()).square().flatten(2)
    real = real.reshape(*errors.shape[:2], -1).expand_as(errors)
    weighted = errors.masked_fill(~real, 0).sum(dim=2) * velocities.weights.to(errors.device)
    return weighted.sum(dim=1) / real.sum(dim=(1, 2)).clamp_min(1)
