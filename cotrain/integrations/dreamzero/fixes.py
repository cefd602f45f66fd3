"""Fixes of DreamZero's model. Each wraps its own code, so its weights, its config and its files stay as they are."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from einops import reduce
from torch import Tensor, cat

from cotrain.errors import CotrainError
from cotrain.integrations.dreamzero.checkout import COMMIT, source_digest
from cotrain.integrations.dreamzero.shapes import serve_any_shape, shaped_for
from cotrain.recipe.section import Section

FRAMES_PER_LATENT = 4

_OUR_ENCODERS = "cotrain.integrations.dreamzero.encoders"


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


def from_stores(batch: Any, transformer: Any) -> tuple[Any, dict[str, Callable[..., Any]]]:
    """The batch as the action head can take it, and by name what stands in for the head's methods."""
    stand_ins: dict[str, Callable[..., Any]] = {}
    # The model has cast every float to the dtype of its weights, but its encoders give bfloat16.
    if "text_embedding" in batch:
        _check_text(batch["text_embedding"], transformer)
        stand_ins["encode_prompt"] = lambda *_: batch["text_embedding"].bfloat16()
    if "latents" not in batch:
        return batch, stand_ins
    _check_latents(batch, transformer)
    latents = batch["latents"].bfloat16()
    first_frame = batch.get("latents.first_frame", latents[:0])
    stand_ins["encode_video"] = lambda *_: latents
    stand_ins["encode_image"] = lambda *_: (batch["latents.clip_features"], first_frame, None)
    one_pixel = latents.new_zeros(1, 1, 1, 1, 3)  # for the head to prepare, and then to pass to the stand-ins
    return type(batch)({**batch, "images": one_pixel}), stand_ins


def _check_text(embedding: Tensor, transformer: Any) -> None:
    if embedding.shape[-1] != transformer.text_dim:
        raise CotrainError(
            f"The stored text embeddings are {embedding.shape[-1]} wide, and the model takes {transformer.text_dim}.",
            f"Make a new store with `--encoder {_OUR_ENCODERS}:text`.",
        )


def _check_latents(batch: Any, transformer: Any) -> None:
    channels = batch["latents"].shape[1]
    needed = ["latents.clip_features", *(["latents.first_frame"] if transformer.concat_first_frame_latent else [])]
    if channels != transformer.out_dim:
        cause = f"The stored latents have {channels} channels, and the model takes {transformer.out_dim}."
    elif lacking := [key for key in needed if key not in batch]:
        cause = f"The store of latents lacks {' and '.join(lacking)}, which tell the model of the first frame."
    else:
        return
    encoder = "latents_14b" if transformer.concat_first_frame_latent else "latents_5b"
    raise CotrainError(cause, f"Make a new store with `--encoder {_OUR_ENCODERS}:{encoder}`.")


class Fixes(Section):
    """Which faults of DreamZero's model to fix."""

    text_lengths: bool = True
    """Zero each prompt's embedding past its own length, and not past the batch's shortest."""
    masked_losses: bool = True
    """Make each sample's loss a mean over its real frames and actions."""
    no_grad: bool = True
    """Let the training pass run without gradient checkpointing, as it does under `torch.no_grad()`."""
    skip_unused_vae: bool = True
    """Leave out the second pass through the VAE where the transformer ignores it, as the 5B one does."""


# The functions whose workings each fix relies on, and their digests at the known commit.
_RELIED_ON = {
    "text_lengths": ("head.encode_prompt",),
    "masked_losses": ("head.forward", "scheduler.training_target"),
    "no_grad": ("transformer._forward_train", "block.forward"),
    "skip_unused_vae": ("head.forward", "head.encode_image", "transformer._forward_train"),
}
_DIGESTS = {
    "head.encode_prompt": "0e93c26c863a",
    "head.encode_image": "71495ed5de31",
    "head.forward": "ee8958df48f2",
    "scheduler.training_target": "76621abc50b1",
    "transformer._forward_train": "39e6127be7fa",
    "block.forward": "9fa76c171028",
}


def apply_fixes(model: torch.nn.Module, **options: bool) -> None:
    """Change DreamZero's `VLA` in place. `options` are the fields of `Fixes`; a second call replaces the first's.

    It then also takes a batch's `text_embedding` and `latents`, in place of running its encoders, and
    batches of any canvas.
    """
    fixes = Fixes.parse(options, "DreamZero's fixes")
    head: Any = getattr(model, "action_head", None)
    if not (hasattr(head, "scheduler") and hasattr(getattr(head, "model", None), "blocks")):
        raise CotrainError(f"{type(model).__name__} is not DreamZero's model.", "Pass its `VLA`, unwrapped.")
    _check_recognised(head, fixes)
    head.encode_prompt = partial(_encode_prompt if fixes.text_lengths else type(head).encode_prompt, head)
    head.forward = partial(_forward, head, fixes)
    serve_any_shape(head)


def _check_recognised(head: Any, fixes: Fixes) -> None:
    transformer = head.model.get_base_model() if hasattr(head.model, "get_base_model") else head.model  # LoRA
    parts = {"head": head, "scheduler": head.scheduler, "transformer": transformer, "block": transformer.blocks[0]}
    classes = {name: type(part) for name, part in parts.items()}
    changed = {}
    for name, digest in _DIGESTS.items():
        part, method = name.split(".")
        if source_digest(getattr(classes[part], method, None)) != digest:
            changed[name] = f"{classes[part].__name__}.{method}"
    if refused := [fix for fix, names in _RELIED_ON.items() if getattr(fixes, fix) and changed.keys() & set(names)]:
        options = " ".join(f"+fixes.{fix}=false" for fix in refused)
        raise CotrainError(
            f"This is not the DreamZero that cotrain's fixes know: it differs from commit {COMMIT} in "
            f"{', '.join(changed.values())}.",
            f"Check out that commit, or turn off what relies on it: {options} on the launch line, or the "
            "same names as arguments.",
        )


def _encode_prompt(head: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    return head.text_encoder(input_ids, attention_mask).bfloat16().masked_fill(attention_mask[..., None] == 0, 0)


def _forward(head: Any, fixes: Fixes, backbone_output: Any, action_input: Any) -> Any:
    """The head's own training pass, watched and steered for as long as it lasts."""
    transformer, scheduler = head.model, head.scheduler
    calls: list[Any] = []  # of the transformer: its keyword arguments and its outputs
    targets: list[Tensor] = []
    with ExitStack() as stack:
        if fixes.no_grad and not (torch.is_grad_enabled() and transformer.gradient_checkpointing):
            for block in transformer.blocks:  # each gives its cache too, which only the checkpointed path drops
                stack.enter_context(block.register_forward_hook(lambda _, __, output: output[0]))
        if fixes.skip_unused_vae and not transformer.concat_first_frame_latent:
            stack.enter_context(patch.object(head, "encode_image", partial(_clip_features_alone, head)))
        action_input, stand_ins = from_stores(action_input, transformer)
        for method, stand_in in stand_ins.items():
            stack.enter_context(patch.object(head, method, stand_in))
        if fixes.masked_losses:
            recording = partial(_recorded, scheduler.training_target, targets)
            stack.enter_context(patch.object(scheduler, "training_target", recording))
            stack.enter_context(
                transformer.register_forward_hook(lambda *call: calls.extend(call[2:]), with_kwargs=True)
            )
        fit_attention = stack.enter_context(shaped_for(head, action_input))
        outputs = type(head).forward(head, backbone_output, action_input)
    if fixes.masked_losses:
        outputs = type(outputs)(masked_losses(*_velocities(scheduler, calls[0], calls[1], targets), action_input))
    # Gradient checkpointing runs the blocks again, perhaps after a batch of another shape has.
    for loss in (value for value in outputs.values() if getattr(value, "requires_grad", False)):
        loss.register_hook(fit_attention)
    return outputs


def clip_features(head: Any, first_frame: Tensor) -> Tensor:
    """[B, 1, 3, H, W] in [-1, 1], to [B, 257, 1280]."""
    with torch.autocast(first_frame.device.type, torch.bfloat16):
        return head.image_encoder.encode_image(first_frame)


def _clip_features_alone(head: Any, image: Tensor, *_: int) -> tuple[Tensor, Tensor, None]:
    return clip_features(head, image), image.new_empty(0), None


def _velocities(
    scheduler: Any, inputs: dict[str, Any], predicted: tuple[Tensor, Tensor | None], targets: list[Tensor]
) -> tuple[Velocities, Velocities | None]:
    def weights(timesteps: Tensor) -> Tensor:
        return scheduler.training_weight(timesteps.flatten()).view(timesteps.shape)

    frames = predicted[0].transpose(1, 2)
    height, width = frames.shape[-2:]  # an odd last row or column has no patch
    video = Velocities(frames, targets[0][..., :height, :width], weights(inputs["timestep"]))
    if predicted[1] is None:
        return video, None
    return video, Velocities(predicted[1], targets[1], weights(inputs["timestep_action"]))


def _recorded(function: Any, results: list[Tensor], *args: Any) -> Tensor:
    results.append(function(*args))
    return results[-1]
