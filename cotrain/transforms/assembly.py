"""Put one sample together: canvas, padded state and action, prompt and flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cotrain.clip import Clip
from cotrain.errors import CotrainError
from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.mixture import SampleFormat
from cotrain.recipe.robot import stable_id
from cotrain.text.instructions import Instruction, cleaned
from cotrain.text.prompts import DEFAULT_INSTRUCTION, NEGATIVE_PROMPT, Prompt, template_of
from cotrain.transforms.vectors import Masked, latent_action, latent_kind, segmentation_target
from cotrain.video.canvas import drop_exterior_view, paint_canvas
from cotrain.video.look import Look

Sample = dict[str, Any]  # numpy arrays, and strings under `text` and `text_negative`


@dataclass(frozen=True)
class Inputs:
    """One sample before tiling and padding. State and action are already normalised."""

    clips: Sequence[Clip | None]  # in view order; None is black
    frame_mask: np.ndarray  # bool [T]
    instruction: Instruction
    state: Masked
    action: Masked | None  # None when serving
    real_steps: np.ndarray | None = None  # bool [A]; by default all
    latents: Mapping[str, np.ndarray] = field(default_factory=dict)  # by column


def markers_of(embodiment: Embodiment, instruction: Instruction) -> frozenset[str]:
    """What the sample is, by its recipe and by its text."""
    return instruction.markers | {embodiment.instance}


def assemble(
    embodiment: Embodiment,
    form: SampleFormat,
    inputs: Inputs,
    rng: np.random.Generator | None,
    canvas: np.ndarray,
    view_count: int = 0,
) -> Sample:
    """The one implementation behind the transform, the data module and the processor.

    With a generator it is a training sample. `canvas`, uint8 [T, H, W, 3], is filled and becomes `images`.
    `view_mask` is at least `view_count` wide.
    """
    # Every draw is always made, so that changing one setting leaves the other draws as they were.
    look = Look.draw(rng) if rng else Look()
    text_draw, view_draw, which_view = rng.random(3) if rng else (1.0, 1.0, 0.0)

    markers = markers_of(embodiment, inputs.instruction)
    latent = latent_kind(markers)
    state, state_mask = inputs.state.padded("state", form.max_state_dim)
    sample: Sample = {
        "state": np.zeros_like(state) if latent else state,
        "state_mask": state_mask,
        "embodiment_id": np.array(_embodiment_id(embodiment, form, latent), np.int64),
        **{f"is_{kind}_instance": np.array(kind in markers) for kind in ("cotrain", "lapa", "dream")},
    }
    if inputs.action is not None:
        sample |= _action_keys(inputs, inputs.action, latent, "segmentation" in markers, form.max_action_dim)
    for key in filter(sample.__contains__, ("state", "action")):
        if not np.isfinite(sample[key]).all():
            raise CotrainError(f"the {key} is not finite as float32. Check its units, and for an all-zero rotation.")

    use_default = form.always_use_default_instruction or text_draw < form.language_dropout_prob
    text = DEFAULT_INSTRUCTION if use_default else inputs.instruction.text or DEFAULT_INSTRUCTION
    sample["text"] = Prompt(template_of(embodiment), cleaned(text, form.formalize_language))
    sample["text_negative"] = NEGATIVE_PROMPT

    views, clips = embodiment.listed_views, inputs.clips
    if view_draw < form.video.exterior_dropout:
        clips = drop_exterior_view(views, clips, which_view)
    paint_canvas(embodiment, clips, look if form.video.augment else Look(), form.video.crop, canvas)
    view_mask = [index < len(clips) and clips[index] is not None for index in range(max(view_count, len(views)))]
    return sample | {"images": canvas, "frame_mask": inputs.frame_mask, "view_mask": np.array(view_mask)}


def _embodiment_id(embodiment: Embodiment, form: SampleFormat, latent: str | None) -> int:
    if latent:
        return form.lapa_embodiment_id if latent == "lapa" else form.dream_embodiment_id
    return stable_id(embodiment.name) if embodiment.id is None else embodiment.id


def _action_keys(inputs: Inputs, ordinary: Masked, latent: str | None, is_segmentation: bool, width: int) -> Sample:
    if latent:
        real_steps = np.ones(len(ordinary.values), bool) if inputs.real_steps is None else inputs.real_steps
        action, mask = latent_action(latent, inputs.latents, ordinary, real_steps, width)
    else:
        action, mask = ordinary.padded("action", width)
    target, target_mask = segmentation_target(ordinary) if is_segmentation else np.split(np.zeros(3, np.float32), [2])
    return {
        "action": action,
        "action_mask": mask,
        "has_real_action": np.array(bool(mask.any()) and not is_segmentation),
        # DreamZero moves a LAPA action into `action`, and leaves these three empty.
        "lapa_action": np.zeros_like(action),
        "lapa_action_mask": np.zeros_like(mask),
        "has_lapa_action": np.array(False),
        "segmentation_target": target,
        "segmentation_target_mask": target_mask,
    }
