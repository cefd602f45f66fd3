"""Processor: raw observations to model inputs, and predicted actions back to the robot's units."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from cotrain.arrays import as_finite, as_numpy, flattened
from cotrain.artifacts.checkpoint import stored_processor
from cotrain.artifacts.state import PROCESSOR_FILE, SavedProcessor
from cotrain.errors import CotrainError, listing
from cotrain.output import write_text
from cotrain.recipe.embodiment import BOTTOM_ROW
from cotrain.recipe.sample_format import Window
from cotrain.samples.canvas_spec import split_canvas
from cotrain.samples.collate import Batch, CotrainCollator
from cotrain.serving.observation import ObservationEncoder, read_parts
from cotrain.steps.normalize import MotionCodec
from cotrain.steps.space import Parts
from cotrain.text.tokenizer import Tokenizer, load_tokenizer


class Processor:
    """What training did to one dataset's samples, for serving.

    Get one from `CotrainDataModule.processor`, `Processor.load` or `Processor.from_checkpoint`.
    """

    def __init__(self, saved: SavedProcessor, tokenizer: Tokenizer) -> None:
        self._saved, self.robot, self._format = saved, saved.robot, saved.sample_format
        text = self._format.text
        self._collator = CotrainCollator(
            tokenizer, text_length=text.length, pad_token=text.pad_token, strings=text.strings
        )
        self._codec = MotionCodec.bind(saved.robot.embodiment, saved.statistics.arrays(), self._format)
        self._encoder = ObservationEncoder(saved, self._codec)

    @property
    def steps_per_second(self) -> float:
        """The rate at which to carry out decoded actions."""
        return self.robot.steps_per_second

    @property
    def frames_per_second(self) -> float:
        """The rate of the frames in a window."""
        return self.steps_per_second / self.window.frame_stride

    @property
    def window(self) -> Window:
        """The recipe's, with `blocks`, `block_steps`, `frame_stride`, `steps` and `frames`."""
        return self._format.window

    @property
    def history_offsets(self) -> tuple[int, ...]:
        """The steps before the present one that the model also sees, such as (-6, -3)."""
        return self.window.history

    @property
    def has_relative_actions(self) -> bool:
        """Whether they depend on a state."""
        return any(dimension.relative for dimension in self._codec.chain.output.dimensions("action"))

    def __repr__(self) -> str:
        robot = self.robot
        cameras, state, action = map(listing, (filter(None, robot.cameras), robot.state, robot.action))
        return f"Processor({robot.embodiment.name}; cameras: {cameras}; state: {state}; action: {action})"

    def encode(self, observation: Mapping[str, Any], *, batched: bool | None = None) -> Batch:
        """Model inputs, always with a batch axis, from the dataset's own columns and "task" or "prompt".

        An action is normalised too, if one is given. A model that was trained with them also needs "history", a list
        of earlier observations, and "goal", a dict of pictures.

        A 4-D image is a batch of single frames if the state or the task has that length, and else one clip.
        `batched` says which outright.
        """
        return self._collator(self._encoder.samples(observation, batched))

    def decode(self, predicted: Any, observation: Mapping[str, Any] | None = None) -> dict[str, np.ndarray]:
        """Predicted actions [B, A, width], [A, width] or [width] to named parts, float64, with the same leading axes.

        Relative actions need the observation's raw state: one for each block of the prediction. A batch with
        `raw_state` will do for an observation. What that masks, or refers to a masked state, is NaN.
        """
        if not self.robot.action:
            raise CotrainError(f"The embodiment {self.robot.embodiment.name!r} has no action parts to decode.")
        own_ids = self.robot.embodiment.id, self._format.dream_embodiment_id
        ids = as_numpy((observation or {}).get("embodiment_id", []), "embodiment_id").ravel().tolist()
        if others := sorted(set(ids).difference(own_ids)):
            raise CotrainError(
                f"The batch has samples of the embodiment id {listing(others)}, and this processor's is {own_ids[0]}.",
                "Decode each sample with the processor of its `dataset_index`.",
            )
        given = as_finite(predicted, "predicted")
        width, horizon = self._codec.action_places.max() + 1, self._format.window.block_steps
        if not 1 <= given.ndim <= 3 or not given.size or given.shape[-1] < width:
            raise CotrainError(
                f"predicted: shape {list(given.shape)}.", f"Pass [B, steps, width], at least {width} wide."
            )
        action = given[(None,) * (3 - given.ndim)]
        if self._codec.has_gaps and (mask := (observation or {}).get("action_mask")) is not None:
            action = self._codec.without_masked(action, as_numpy(mask, "action_mask"))
        size, steps = action.shape[:2]
        blocks = -(-steps // horizon)
        if blocks > 1:
            action = np.pad(action, [(0, 0), (0, blocks * horizon - steps), (0, 0)], mode="edge")
        known = self._known_states(observation, size)
        lacks_states = any(part.shape[1] < blocks for part in known.values())
        state, origin = _block_states(known, blocks)
        parts = self._codec.decode(action.reshape(size * blocks, -1, action.shape[-1]), state, origin)
        is_finite = all(np.isfinite(part).all() for part in parts.values())
        # A step that thresholds turns NaN into a number, so a relative action cannot be left to show it.
        if lacks_states and (self._codec.chain.needs_block_states or not is_finite):
            raise CotrainError(
                f"Decoding {blocks} block(s) of {horizon} steps needs the raw state at the start of each.",
                "Pass the observation, with the state as [B, blocks, width] for several blocks.",
            )
        is_masked = "action_mask" in (observation or {}) or any(np.isnan(part).any() for part in known.values())
        if not is_finite and not (self._codec.has_gaps and is_masked):
            raise CotrainError(
                "predicted: does not decode to finite numbers.", "Check for a rotation that is all zero."
            )
        return {
            name: part.reshape(size, -1, part.shape[-1])[:, :steps].reshape(*given.shape[:-1], -1)
            for name, part in parts.items()
        }

    def flat_action(self, parts: Mapping[str, Any], *, fill: float = np.nan) -> np.ndarray:
        """Decoded parts as the dataset's action column; several columns are joined in the dataset's order.

        What the model does not predict is `fill`: NaN unless told, as zero would be a command.
        """
        if missing := self.robot.action.keys() - parts.keys():
            raise CotrainError(
                f"flat_action: the part(s) {listing(sorted(missing))} are missing.", "Pass what `decode` gave."
            )
        used = {piece.column for pieces in self.robot.action.values() for piece in pieces}
        leading = np.shape(parts[next(iter(self.robot.action))])[:-1]
        columns = {
            name: np.full((*leading, width), float(fill))
            for name, width in self.robot.column_widths.items()
            if name in used
        }
        for column, start, stop in (piece for piece in self.robot.bottom_rows if piece.column in columns):
            columns[column][..., start:stop] = BOTTOM_ROW
        for name, pieces in self.robot.action.items():
            values, ends = as_numpy(parts[name], name), np.cumsum([piece.width for piece in pieces]).tolist()
            if values.shape != (*leading, ends[-1]):
                raise CotrainError(
                    f"{name}: shape {list(values.shape)}, not {[*leading, ends[-1]]}.", "Pass what `decode` gave."
                )
            for (column, start, stop), value in zip(pieces, np.split(values, ends[:-1], axis=-1), strict=True):
                columns[column][..., start:stop] = value
        return np.concatenate(list(columns.values()), axis=-1)

    def split_views(self, canvas: Any, *, channel_axis: int | None = None) -> dict[str, np.ndarray]:
        """A generated canvas [..., H, W, 3], [..., 3, H, W] or [..., 3, T, H, W] as named views [..., h, w, 3].

        It may have any size. `channel_axis` is needed only where two axes could be the colours.
        """
        if not self._format.video.tile:
            raise CotrainError("With `video.tile: false` there is no canvas.", "The views are in the robot's order.")
        array = as_numpy(canvas, "canvas")
        axes = [axis for axis in (-1, -3, -4) if array.ndim >= max(3, -axis) and array.shape[axis] == 3]
        if channel_axis is not None:
            axes = [axis for axis in axes if channel_axis in (axis, axis + array.ndim)]
        if not axes:
            raise CotrainError(
                f"canvas: shape {list(array.shape)}.", "Pass pictures that end in [H, W, 3], [3, H, W] or [3, T, H, W]."
            )
        if axes == [-3, -4]:
            raise CotrainError(
                f"canvas: in the shape {list(array.shape)}, either of two axes could be the colours.",
                "Pass channel_axis=-3 for [T, 3, H, W], or channel_axis=-4 for [3, T, H, W].",
            )
        return split_canvas(self.robot.embodiment, np.moveaxis(array, axes[0], -1))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write processor.json and tokenizer.json."""
        path = Path(folder).expanduser()
        self._collator.tokenizer.save_pretrained(path)
        write_text(path / PROCESSOR_FILE, self._saved.model_dump_json(indent=1))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """From a folder that `save` or `cotrain export` wrote."""
        path = Path(folder).expanduser().absolute() / PROCESSOR_FILE
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise CotrainError(
                f"cannot be read ({error}).", "Name a folder that `Processor.save` wrote.", file=path
            ) from None
        return cls._restored(stored, load_tokenizer(path.parent), path)

    @classmethod
    def from_checkpoint(cls, checkpoint: str | os.PathLike[str] | Mapping[str, Any], dataset: int | str = 0) -> Self:
        """From a Lightning checkpoint, as a file or loaded. `dataset` is an index in the mixture, or a name."""
        origin = "checkpoint" if isinstance(checkpoint, Mapping) else checkpoint
        return cls._restored(*stored_processor(checkpoint, dataset, origin), origin)

    @classmethod
    def _restored(cls, stored: Any, tokenizer: Tokenizer, origin: object) -> Self:
        saved = SavedProcessor.read(stored, origin)
        try:
            return cls(saved, tokenizer)
        except CotrainError as error:
            raise error.within(origin) from None

    def _raw_state(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        if "raw_state" not in given:
            return read_parts(given, self.robot, "state")
        read = as_numpy if self._codec.has_gaps else as_finite
        raw, space = read(given["raw_state"], "raw_state").astype(np.float64), self._codec.chain.spaces[0]
        if not 1 <= raw.ndim <= 3 or raw.shape[-1] < len(space.dimensions("state")):
            raise CotrainError(f"raw_state: shape {list(raw.shape)}.", "Pass that of a batch of this dataset.")
        return space.split("state", raw)

    def _known_states(self, observation: Mapping[str, Any] | None, size: int) -> dict[str, np.ndarray]:
        """Parts [size, any number of blocks, width]."""
        given = {} if observation is None else self._raw_state(flattened(observation))
        states = {}
        for name, spec in self._codec.chain.spaces[0].state.items():
            part = given.get(name, np.empty((size, 0, spec.width)))
            if part.ndim < 3:
                part = part.reshape(1, -1, spec.width) if size == 1 else part.reshape(-1, 1, spec.width)
            if len(part) not in (1, size):
                raise CotrainError(
                    f"The prediction is a batch of {size}, but the state of {len(part)}.", "Pass the same samples."
                )
            states[name] = np.broadcast_to(part, (size, *part.shape[1:]))
        return states


def _block_states(known: Parts, blocks: int) -> tuple[Parts, Parts]:
    """Parts [size * blocks, width]: the latest states, and the first. NaN where not given, so that any use shows."""
    latest, first = {}, {}
    for name, part in known.items():
        size, count, width = part.shape
        shape = size, blocks, width
        latest[name] = np.broadcast_to(part[:, -blocks:] if count >= blocks else np.nan, shape).reshape(-1, width)
        first[name] = np.broadcast_to(part[:, :1] if count else np.nan, shape).reshape(-1, width)
    return latest, first
