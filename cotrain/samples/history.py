"""The frames, states and actions before a window, and its goal frame."""

import numpy as np

from cotrain.recipe.mixture import SampleFormat
from cotrain.samples.assembly import Sample
from cotrain.steps.codec import MotionCodec
from cotrain.steps.masked import Masked
from cotrain.steps.space import Motion, Parts


def history_keys(
    codec: MotionCodec, form: SampleFormat, state: Parts, action: Parts, real: np.ndarray, *, has_motion: bool = True
) -> Sample:
    """From raw parts [N, width] and bool [N]. Each step is a block: a relative action is from its own state."""
    states = actions = Masked.absent(len(real))
    if has_motion:
        motion = Motion(state, {name: part[:, None] for name, part in action.items()})
        with np.errstate(all="ignore"):  # the caller refuses what is not finite
            states, actions = codec.encode(motion, real[:, None])
    return {
        "history_state": states.padded("state", form.max_state_dim)[0],
        "history_action": actions.padded("action", form.max_action_dim)[0],
        "history_mask": real,
    }


def context_keys(context: np.ndarray, history_mask: np.ndarray | None) -> Sample:
    """From the painted canvases, uint8 [C, H, W, 3]. Those that would lie before the episode are made black."""
    keys, past = {}, 0 if history_mask is None else len(history_mask)
    if history_mask is not None:
        keys["history_images"] = context[:past]
        keys["history_images"][~history_mask] = 0
    return keys | ({"goal_image": context[past]} if len(context) > past else {})
