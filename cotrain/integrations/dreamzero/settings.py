"""Read cotrain's part of DreamZero's launch line, and check that the recipe makes what the model takes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cotrain.errors import CotrainError
from cotrain.integrations.dreamzero.fixes import FRAMES_PER_LATENT
from cotrain.integrations.dreamzero.shapes import encoded_size
from cotrain.mixture.fine_tuning import load_recipe
from cotrain.recipe.loading import load_embodiment
from cotrain.recipe.mixture import Mixture
from cotrain.text.prompts import NEGATIVE_PROMPT
from cotrain.text.tokenizer import load_tokenizer


def recipe_of(config: Any) -> Mixture:
    """From `+recipe=FILE`, with any `+recipe_overrides.KEY=VALUE`."""
    if not config.get("recipe"):
        raise CotrainError("The launch line names no recipe.", "Add +recipe=mix.yaml.")
    # Even with the loss replaced, the model works out its own, which needs the column.
    recipe = load_recipe(config.recipe, {**config.get("recipe_overrides", {}), "has_real_action_as_column": True})
    if recipe.tokenizer is None or recipe.window.offsets or not recipe.video.tile or recipe.text.strings:
        advice = "Name a `tokenizer`, and remove `window.offsets`, `video.tile` and `text.strings`."
        raise CotrainError("DreamZero takes token ids, whole blocks and one canvas.", advice)
    recipe = _with_tokenizer(recipe, config.get("tokenizer_path"))
    if mismatches := list(_mismatches(recipe, config.model.config.action_head_cfg.config)):
        lines = "".join(f"\n  {line}" for line in mismatches)
        raise CotrainError(
            f"The recipe does not make what the model takes:{lines}\n", "Change the recipe, or the launch line."
        )
    return recipe


def settings_of(recipe: Mixture) -> dict[str, Any]:
    """The keys of DreamZero's config that the recipe decides. Its own server reads them from the saved conf.yaml."""
    embodiments = [load_embodiment(entry.embodiment) for entry in recipe.datasets if entry.embodiment]
    steps = [step.model_dump() for embodiment in embodiments for step in embodiment.steps]
    parts = list(dict.fromkeys(part for step in steps if step["step"] == "relative_action" for part in step["parts"]))
    return {
        "tokenizer_path": recipe.tokenizer,
        "relative_action": bool(parts),
        "relative_action_keys": parts,
        "relative_action_per_horizon": bool(parts) and recipe.statistics.per_horizon,
    }


def refuse_contradictions(config: Any, recipe: Mixture, words: Sequence[str]) -> None:
    """`words` are the launch line's. What only a config file of DreamZero's says gives way to the recipe."""
    named = {word.partition("=")[0].lstrip("+") for word in words}
    for key, value in settings_of(recipe).items():
        if key in named and key != "tokenizer_path" and config.get(key) != value:
            raise CotrainError(
                f"The launch line has {key}={config.get(key)}, and by the recipe it is {value}.",
                "Leave it out. The embodiments' `relative_action` steps and `statistics.per_horizon` decide.",
            )


def _with_tokenizer(recipe: Mixture, path: str | None) -> Mixture:
    if path in (None, recipe.tokenizer, Mixture.model_fields["tokenizer"].default):
        return recipe
    if "tokenizer" not in recipe.model_fields_set:
        return load_recipe(recipe, {"tokenizer": path})
    theirs, ours = (load_tokenizer(source).encode(NEGATIVE_PROMPT)[0] for source in (path, recipe.tokenizer))
    if not np.array_equal(theirs, ours):
        raise CotrainError(
            f"The launch line's tokenizer_path, {path}, gives other ids than the recipe's {recipe.tokenizer}.",
            "Name one tokenizer only.",
        )
    return recipe


def has_own_canvases(recipe: Mixture) -> bool:
    return any(entry.video for entry in recipe.datasets)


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
    if has_own_canvases(recipe):
        if (size := encoded_size(head)) and size != (video.height, video.width):
            yield f"with canvases of their own none is resized, so `video` must be the model's {size[0]}x{size[1]}"
        for own in (recipe.for_entry(entry).video for entry in recipe.datasets):
            if own.height % 16 or own.width % 16:
                yield f"a canvas is {own.height}x{own.width}, but its sides must be multiples of 16"
    elif not encoded_size(head):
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
    blocks = max(recipe.for_entry(entry).window.blocks for entry in recipe.datasets)
    if 0 < transformer.max_chunk_size < blocks:
        yield f"window.blocks is {blocks}, but max_chunk_size is {transformer.max_chunk_size}"
