"""Put one sample together: padded state and action, history, prompt and flags. Training and serving share this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cotrain.errors import CotrainError
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS, Embodiment, stable_id
from cotrain.recipe.sample_format import SampleFormat
from cotrain.samples.canvas_spec import Augmentation, CanvasSpec, view_specs
from cotrain.steps.normalize import MotionCodec
from cotrain.steps.space import Masked, Motion, Parts
from cotrain.text.instructions import Instruction, cleaned, markers_of
from cotrain.text.prompts import Prompt, default_instruction, negative_prompt, template_of, with_one_subject

Sample = dict[str, Any]  # numpy arrays, and strings under `text` and `text_negative`

PICTURE_KEYS = ("images", "view_images")
_BY_BLOCK = ("state", "state_mask", "raw_state", "action", "action_mask", "lapa_action", "lapa_action_mask")


@dataclass(frozen=True)
class Inputs:
    """One sample before padding. State and action are already normalised."""

    instruction: Instruction
    state: Masked
    action: Masked | None  # None when serving
    real_steps: np.ndarray | None = None  # bool [A]; by default all
    pseudo_actions: Mapping[str, np.ndarray] = field(default_factory=dict)  # by column


def assemble(
    embodiment: Embodiment,
    form: SampleFormat,
    inputs: Inputs,
    rng: np.random.Generator | None,
    canvas_size: tuple[int, int] | None = None,
) -> tuple[Sample, CanvasSpec]:
    """The one implementation behind the transform, the stream and the processor. A generator means training."""
    scene, text_draw = draw_scene(embodiment, form, rng, canvas_size)
    return sample_values(embodiment, form, inputs, text_draw if rng else None), scene


def sample_values(embodiment: Embodiment, form: SampleFormat, inputs: Inputs, text_draw: float | None) -> Sample:
    """All but the pictures. `text_draw`, in [0, 1), decides the text's dropout, and is None outside training."""
    markers = markers_of(embodiment, inputs.instruction)
    pseudo_kind = pseudo_action_kind(markers)
    state, state_mask = inputs.state.padded("state", form.max_state_dim)
    sample: Sample = {
        "state": np.zeros_like(state) if pseudo_kind else state,
        "state_mask": state_mask,
        "embodiment_id": np.array(_embodiment_id(embodiment, form, pseudo_kind), np.int64),
        **{f"is_{kind}_instance": np.array(kind in markers) for kind in ("cotrain", "lapa", "dream")},
    }
    if inputs.action is not None:
        is_labelled = PSEUDO_ACTION_COLUMNS["dream"] in inputs.pseudo_actions
        is_own = embodiment.instance == "dream" and inputs.action.values.size and not is_labelled
        sample |= _action_keys(
            inputs, inputs.action, None if is_own else pseudo_kind, "segmentation" in markers, form.max_action_dim
        )
    for key in filter(sample.__contains__, ("state", "action")):
        if not np.isfinite(sample[key]).all():
            raise CotrainError(f"the {key} is not finite as float32.", "Check its units, and for an all-zero rotation.")

    is_dropped = text_draw is not None and text_draw < form.language_dropout_prob
    is_empty = text_draw is not None and text_draw >= 1 - form.text.empty_prob
    use_default = form.always_use_default_instruction or is_dropped
    sample["text"] = "" if is_empty else prompt_of(embodiment, form, None if use_default else inputs.instruction.text)
    sample["text_negative"] = negative_prompt(form.text)
    return sample


def draw_scene(
    embodiment: Embodiment,
    form: SampleFormat,
    rng: np.random.Generator | None,
    canvas_size: tuple[int, int] | None = None,
) -> tuple[CanvasSpec, float]:
    """With the draw for the text's dropout, which comes between those for the pictures."""
    # Every draw is always made, so that changing one setting leaves the other draws as they were.
    augmentation = Augmentation.draw(rng, [strength for _, strength in form.video.jitter]) if rng else Augmentation()
    text_draw, view_draw, which_view = rng.random(3) if rng else (1.0, 1.0, 0.0)
    scene = CanvasSpec(
        view_specs(embodiment, *(canvas_size or (form.video.height, form.video.width)), tile=form.video.tile),
        form.video.crop,
        augmentation if form.video.augment else Augmentation(),
        blackout=float(which_view) if view_draw < form.video.exterior_dropout else None,
    )
    return scene, text_draw


def prompt_of(embodiment: Embodiment, form: SampleFormat, instruction: str | None) -> Prompt:
    text = instruction or default_instruction(form.text)
    template, text = template_of(embodiment), cleaned(text, form.formalize_language, form.text.lowercase)
    # A robot's prompts stay as checkpoints know them. Captions of plain video are often whole sentences.
    return Prompt(template, text) if embodiment.action else with_one_subject(template, text)


def picture_keys(images: np.ndarray, frame_mask: np.ndarray, shown: Sequence[bool], view_count: int) -> Sample:
    """What a sample gains once its canvas is painted."""
    view_mask = np.array([*shown, *[False] * (view_count - len(shown))], bool)
    return {"view_images" if images.ndim == 5 else "images": images, "frame_mask": frame_mask, "view_mask": view_mask}


def _embodiment_id(embodiment: Embodiment, form: SampleFormat, pseudo_kind: str | None) -> int:
    if pseudo_kind:
        return form.lapa_embodiment_id if pseudo_kind == "lapa" else form.dream_embodiment_id
    return stable_id(embodiment.name) if embodiment.id is None else embodiment.id


def _action_keys(
    inputs: Inputs, ordinary: Masked, pseudo_kind: str | None, is_segmentation: bool, width: int
) -> Sample:
    if pseudo_kind:
        real_steps = np.ones(len(ordinary.values), bool) if inputs.real_steps is None else inputs.real_steps
        action, mask = pseudo_action(pseudo_kind, inputs.pseudo_actions, ordinary, real_steps, width)
    else:
        action, mask = ordinary.padded("action", width)
    no_target = np.zeros(2, np.float32), np.zeros(1, np.float32)
    target, target_mask = segmentation_target(ordinary) if is_segmentation else no_target
    return {
        "action": action,
        "action_mask": mask,
        "has_real_action": np.array(bool(mask.any()) and not is_segmentation),
        # DreamZero moves a LAPA action into `action`, and leaves these three empty.
        "lapa_action": np.zeros(action.shape, np.float32),
        "lapa_action_mask": np.zeros(mask.shape, bool),
        "has_lapa_action": np.array(False),
        "segmentation_target": target,
        "segmentation_target_mask": target_mask,
    }


def history_keys(
    codec: MotionCodec,
    form: SampleFormat,
    state: Parts,
    action: Parts,
    real: np.ndarray,
    *,
    has_motion: bool,
    with_masks: bool,
) -> Sample:
    """From raw parts [N, width] and bool [N]. Each step is a block: a relative action is from its own state."""
    states = actions = Masked.absent(len(real))
    if has_motion:
        motion = Motion(state, {name: part[:, None] for name, part in action.items()})
        with np.errstate(all="ignore"):  # the caller refuses what is not finite
            states, actions = codec.encode(motion, real[:, None])
    keys = {"history_mask": real}
    for kind, rows, width in (("state", states, form.max_state_dim), ("action", actions, form.max_action_dim)):
        keys[f"history_{kind}"], mask = rows.padded(kind, width)
        keys |= {f"history_{kind}_mask": mask} if with_masks else {}
    return keys


def context_keys(context: np.ndarray, history_mask: np.ndarray | None) -> Sample:
    """From the painted canvases, uint8 [..., C, H, W, 3]. Those that would lie before the episode are made black."""
    if history_mask is None:
        return split_context(context, 0)
    keys = split_context(context, len(history_mask))
    keys["history_images"][..., ~history_mask, :, :, :] = 0
    return keys


def split_context(context: np.ndarray, past: int) -> dict[str, np.ndarray]:
    history = {"history_images": context[..., :past, :, :, :]} if past else {}
    return history | ({"goal_image": context[..., past, :, :, :]} if context.shape[-4] > past else {})


def pseudo_action_kind(markers: frozenset[str]) -> str | None:
    """Whether the sample's action is replaced: "lapa", "dream" or None."""
    kinds = [kind for kind in PSEUDO_ACTION_COLUMNS if kind in markers]
    if len(kinds) > 1:
        raise CotrainError("it is marked as both LAPA and DREAM.", "Keep one marker, or one `instance`.")
    return kinds[0] if kinds else None


def pseudo_action(
    kind: str, columns: Mapping[str, np.ndarray], ordinary: Masked, real_steps: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The padded action and mask of a LAPA or DREAM sample, from a flat vector [A * width] or from rows [A, any]."""
    column, steps = PSEUDO_ACTION_COLUMNS[kind], len(real_steps)
    if column not in columns:
        raise CotrainError(f"it is a {kind.upper()} sample, but has no {column!r}.", "Add that, or remove the marker.")
    values = columns[column]
    mask = real_steps[:, None]
    if values.shape in ((steps * width,), (1, steps * width)):
        values = values.reshape(steps, width)
        if kind == "dream" and ordinary.values.size:
            mask = mask & ordinary.padded("action", width)[1]
    elif values.ndim == 2 and len(values) == steps and values.shape[1] <= width:
        values, mask = Masked(values, mask).padded("action", width)
    else:
        raise CotrainError(
            f"{column!r} has shape {list(values.shape)}.",
            f"It must be one vector of {steps * width} numbers ({steps} steps of max_action_dim {width}), "
            f"or a vector of at most {width} for each step.",
        )
    # As in DreamZero, a flat DREAM vector keeps its numbers where the ordinary action's mask is false.
    values, _ = Masked(values, real_steps[:, None]).padded("action", width)
    if kind == "lapa" and np.abs(values).max() > 1:
        raise CotrainError(f"{column!r} reaches {np.abs(values).max():g}.", "Normalise LAPA actions to [-1, 1].")
    return values, np.broadcast_to(mask, values.shape).copy()


def segmentation_target(action: Masked) -> tuple[np.ndarray, np.ndarray]:
    """float32 [2] and [1]: the last three numbers of the first row."""
    if action.values.shape[1] < 3:
        raise CotrainError("a segmentation action must end in the target's two numbers and its mask.", "Add them.")
    last = action.values[0, -3:].astype(np.float32)
    return last[:2], last[2:]


def first_blocks(key: str, value: Any, kept: int, blocks: int, *, axis: int = 0) -> Any:
    """The start of a value that runs along the window. `axis` is 1 in a batch, and 0 in a sample."""
    if key in (*PICTURE_KEYS, "frame_mask", "frame_index"):
        last = 1
    elif key in _BY_BLOCK or key.startswith(("extras.", "extras_mask.")):
        last = 0
    else:
        return value
    axis += key == "view_images"
    return value[*[slice(None)] * axis, : (value.shape[axis] - last) // blocks * kept + last]
