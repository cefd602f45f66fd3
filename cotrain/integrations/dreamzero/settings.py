"""Read cotrain's part of DreamZero's launch line, and check that the recipe makes what the model takes."""

from collections.abc import Iterator
from typing import Any

from cotrain.errors import CotrainError
from cotrain.integrations.dreamzero.losses import FRAMES_PER_LATENT
from cotrain.recipe.loading import load_mixture
from cotrain.recipe.mixture import Mixture


def recipe_of(config: Any) -> Mixture:
    """From `+recipe=FILE`, with any `+recipe_overrides.KEY=VALUE`."""
    if not config.get("recipe"):
        raise CotrainError("The launch line names no recipe.", "Add +recipe=mix.yaml.")
    # Even with the loss replaced, the model works out its own, which needs the column.
    recipe = load_mixture(config.recipe, {**config.get("recipe_overrides", {}), "has_real_action_as_column": True})
    if mismatches := list(_mismatches(recipe, config.model.config.action_head_cfg.config)):
        lines = "".join(f"\n  {line}" for line in mismatches)
        raise CotrainError(
            f"The recipe does not make what the model takes:{lines}\n", "Change the recipe, or the launch line."
        )
    return recipe


def encoded_size(head: Any) -> tuple[int, int] | None:
    """The height and width that the model resizes the canvas to, if it does. `head` is the action head's config."""
    height, width = getattr(head, "target_video_height", None), getattr(head, "target_video_width", None)
    if height and width:
        return height, width
    return (176, 320) if head.diffusion_model_cfg.get("frame_seqlen") in (50, 55) else None


def _mismatches(recipe: Mixture, head: Any) -> Iterator[str]:
    window, video, transformer = recipe.window, recipe.video, head.diffusion_model_cfg
    sizes = [
        ("window.block_steps", window.block_steps, "action_horizon", head.action_horizon),
        ("window.block_steps", window.block_steps, "num_action_per_block", transformer.num_action_per_block),
        (
            "window.block_steps / frame_stride",
            window.block_steps // window.frame_stride,
            f"{FRAMES_PER_LATENT} * num_frame_per_block",
            FRAMES_PER_LATENT * head.num_frame_per_block,
        ),
        ("text.length", recipe.text.length, "the transformer's", transformer.get("text_len", 512)),
        ("max_state_dim", recipe.max_state_dim, "the transformer's", transformer.get("max_state_dim", 64)),
        ("max_action_dim", recipe.max_action_dim, "the transformer's", transformer.get("action_dim", 32)),
    ]
    if not encoded_size(head):
        patch = 32 if head.vae_cfg.get("z_dim") == 48 else 16  # pixels
        tokens = (video.height // patch) * (video.width // patch)
        sizes.append(
            (
                f"the token count of a {video.height}x{video.width} canvas",
                tokens,
                "frame_seqlen",
                transformer.frame_seqlen,
            )
        )
    yield from (f"{ours} is {given}, but {theirs} is {taken}" for ours, given, theirs, taken in sizes if given != taken)
    if 0 < transformer.max_chunk_size < window.blocks:
        yield f"window.blocks is {window.blocks}, but max_chunk_size is {transformer.max_chunk_size}"
