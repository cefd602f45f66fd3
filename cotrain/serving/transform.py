"""DreamTransform: model inputs from bare arrays, with no dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cotrain.arrays import as_finite, as_pictures, flattened
from cotrain.errors import CotrainError
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS, Embodiment, FoundViews, View
from cotrain.recipe.loading import EmbodimentLike, load_embodiment
from cotrain.recipe.sample_format import SampleFormat, Video
from cotrain.recipe.section import plain
from cotrain.render.canvas import paint_canvas
from cotrain.samples.assembly import Inputs, Sample, assemble, picture_keys, pseudo_action_kind
from cotrain.samples.canvas_spec import natural_size
from cotrain.steps.space import Masked
from cotrain.text.instructions import choose_instruction, is_label, markers_of
from cotrain.text.prompts import template_of
from cotrain.video.frames import Clip


class DreamTransform:
    """Tile the views, pad state and action with masks, word the prompt, and flag the kind of instance.

    Args:
        embodiment: A built-in name, a recipe file, or the recipe's keys.
        training: False gives what inference needs: no random draws, and no action keys.
        max_state_dim, max_action_dim: The widths to pad to.
        block_steps: Actions in a block; an action's rows must be a multiple of it.
        blocks: The blocks that an absent state or action is filled with.
        video: A recipe's `video` keys, to crop, resize and jitter. By default views are tiled as they are.
        language_dropout_prob: The probability of the default instruction in training.
        always_use_default_instruction: Ignore every instruction's text.
        formalize_language: Remove punctuation from instructions.
        lapa_embodiment_id, dream_embodiment_id: The ids of those instances.
        text: A recipe's `text` keys: the default instruction, the negative prompt and dropout to empty text.
        seed: Of the generator that a call uses when it is given none.
    """

    def __init__(
        self,
        embodiment: EmbodimentLike,
        *,
        training: bool = True,
        max_state_dim: int = 64,
        max_action_dim: int = 32,
        block_steps: int = 24,
        blocks: int | None = None,
        video: Video | Mapping[str, Any] | None = None,
        language_dropout_prob: float = 0.0,
        always_use_default_instruction: bool = False,
        formalize_language: bool = False,
        lapa_embodiment_id: int = 27,
        dream_embodiment_id: int = 31,
        text: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> None:
        self.embodiment = load_embodiment(embodiment)
        if "{fps}" in (self.embodiment.prompt or ""):
            raise CotrainError("DreamTransform knows no rate to put for {fps}.", "Write it out in the `prompt`.")
        self.training = training
        settings = {
            "max_state_dim": max_state_dim,
            "max_action_dim": max_action_dim,
            "window": {"blocks": 1 if blocks is None else blocks, "block_steps": block_steps, "frame_stride": 1},
            "video": {"crop": 1, "augment": False} if video is None else plain(video),
            "language_dropout_prob": language_dropout_prob,
            "always_use_default_instruction": always_use_default_instruction,
            "formalize_language": formalize_language,
            "lapa_embodiment_id": lapa_embodiment_id,
            "dream_embodiment_id": dream_embodiment_id,
            "text": plain(text or {}),
        }
        self._format = SampleFormat.parse(settings, "DreamTransform")
        self._has_canvas, self._has_blocks = video is not None, blocks is not None
        self._rng = np.random.default_rng(seed)

    def __call__(self, sample: Mapping[str, Any], rng: np.random.Generator | None = None) -> Sample:
        """`video` uint8 [T, V, H, W, 3]; optionally `state` [K, width], `action` [A, width] and `annotation.*` text.

        With one more leading axis on each, it is a batch, and so is the result. Inputs are left as they are.
        """
        given = {key: value for key, value in flattened(sample).items() if value is not None}
        if "video" not in given:
            raise CotrainError(f"DreamTransform: needs `video` [T, V, H, W, 3], but was given {sorted(given)}.")
        video = as_pictures(given["video"], "video", (5, 6))
        numbers = {
            key: as_finite(given[key], key)
            for key in ("state", "action", *PSEUDO_ACTION_COLUMNS.values())
            if key in given
        }
        texts = {key: given[key] for key in given if key.split(".")[0] in ("annotation", "task") and not is_label(key)}
        rng = (rng or self._rng) if self.training else None
        if video.ndim == 5:
            return self._one(video, numbers, list(texts.values()), rng, "the sample")

        texts = {key: [text] * len(video) if isinstance(text, str | bytes) else text for key, text in texts.items()}
        for key, value in (numbers | texts).items():
            if (len(value) if isinstance(value, Sequence) or np.ndim(value) else 0) != len(video):
                raise CotrainError(
                    f"DreamTransform: `video` is a batch of {len(video)}, so {key!r} needs as many items."
                )
        samples = [
            self._one(
                clip,
                {key: value[i] for key, value in numbers.items()},
                [text[i] for text in texts.values()],
                rng,
                f"sample {i}",
            )
            for i, clip in enumerate(video)
        ]
        if len({one["action"].shape for one in samples if "action" in one}) > 1:
            raise CotrainError(
                "DreamTransform: the LAPA and DREAM actions of this batch differ in steps.", "Pass as many."
            )
        gathered = {key: [one[key] for one in samples] for key in samples[0]}
        return {key: values if isinstance(values[0], str) else np.stack(values) for key, values in gathered.items()}

    def _one(
        self,
        video: np.ndarray,
        numbers: dict[str, np.ndarray],
        texts: list[object],
        rng: np.random.Generator | None,
        name: str,
    ) -> Sample:
        try:
            embodiment = self._with_views(video.shape[1])
            clips = [Clip.from_rgb(video[:, view]) for view in range(video.shape[1])]
            instruction = choose_instruction(texts, rng)
            state = self._rows(numbers, "state", horizon=1) or Masked.absent(self._format.window.blocks)
            action = None
            if self.training:
                steps = self._steps_without_action(numbers, markers_of(embodiment, instruction))
                action = self._rows(numbers, "action", self._format.window.block_steps) or Masked.absent(steps)
            asked = (self._format.video.height, self._format.video.width)
            size = asked if self._has_canvas else natural_size(embodiment, *video.shape[2:4])
            inputs = Inputs(instruction, state, action, pseudo_actions=numbers)
            values, scene = assemble(embodiment, self._format, inputs, rng, size)
            shape = (*self._format.video.shape(len(video), len(scene.views))[:-3], *size, 3)
            shown = paint_canvas(scene, clips, canvas := np.empty(shape, np.uint8))
            return values | picture_keys(canvas, np.ones(len(video), bool), shown, len(scene.views))
        except CotrainError as error:
            raise error.within(f"DreamTransform({self.embodiment.name!r}), {name} with text {texts!r:.100}") from None

    def _with_views(self, count: int) -> Embodiment:
        """The embodiment for a video of this many views, with a prompt that calls any missing ones black."""
        embodiment, views = self.embodiment, self.embodiment.listed_views
        room = len(embodiment.slots)
        if isinstance(embodiment.views, FoundViews):
            room = min(room, embodiment.views.first)
        if count > room:
            raise CotrainError(
                f"`video` has {count} views, but there is room for {room}.", "Pass fewer, as [T, V, H, W, 3]."
            )
        unnamed = tuple(View(name=ordinal) for ordinal in ("first", "second", "third", "fourth")[len(views) : count])
        embodiment = embodiment.with_changes(views=views + unnamed)
        return embodiment.with_changes(prompt=template_of(embodiment, absent=[view.name for view in views[count:]]))

    @staticmethod
    def _rows(numbers: dict[str, np.ndarray], key: str, horizon: int) -> Masked | None:
        if key not in numbers or not numbers[key].size:
            return None
        values = np.atleast_2d(numbers[key])
        if values.ndim != 2 or len(values) % horizon:
            raise CotrainError(
                f"`{key}` has shape {list(values.shape)}.", f"Pass [rows, width], the rows a multiple of {horizon}."
            )
        return Masked.whole(values)

    def _steps_without_action(self, numbers: dict[str, np.ndarray], markers: frozenset[str]) -> int:
        """One block, unless told otherwise or a LAPA or DREAM action shows more."""
        window, kind = self._format.window, pseudo_action_kind(markers)
        # An unmarked sample follows the columns too, so that it can share a batch with marked ones.
        columns = [
            column for name, column in PSEUDO_ACTION_COLUMNS.items() if column in numbers and kind in (name, None)
        ]
        if self._has_blocks or not columns:
            return window.steps
        rows = np.atleast_2d(numbers[columns[0]])
        steps = len(rows) if len(rows) > 1 else rows.size // self._format.max_action_dim
        return max(1, steps // window.block_steps) * window.block_steps
