"""Stored latents of a mixture's windows: which windows a store holds, their keys, and reading them."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from cotrain.arrays import flattened
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.mixture import Mixture
from cotrain.recipe.sample_format import Video
from cotrain.samples.canvas_spec import RenderResult
from cotrain.sampling.sampler import SampleIndex
from cotrain.sampling.shuffle import Bits, hash64
from cotrain.stores.staleness import are_gone, current_records, episode_keys, read_records, records_of
from cotrain.stores.store import Facts, Store, Tensors, refuse_changes

_WINDOW_KEYS = {"blocks", "block_steps", "frame_stride"}
_AUGMENTATION_KEYS = {"augment", "jitter", "exterior_dropout"}

LATENTS = "latents"
SHOWN = "shown"  # bool [1, T + views]: `RenderResult.frames`, and then its `views`
_MOST_EXPECTED = 1024  # windows


class Windows(NamedTuple):
    """Of one dataset. Each is int64 [N]."""

    episodes: np.ndarray  # as the index counts them
    starts: np.ndarray
    augmentations: np.ndarray  # which of the window's; 0 is the evaluation view

    @classmethod
    def wanted(cls, mixture: BoundMixture, number: int) -> Self:
        """All that training and validation can ask for, by episode and start. The mixture draws from a store."""
        held_out = mixture.datasets[number].held_out_windows(mixture.recipe.validation.max_windows)
        table = np.array([(*window, 0) for window in held_out], np.int64).reshape(-1, 3)
        if mixture.mean_shares[number]:
            table = np.concatenate([table, mixture.training_starts[number].windows()])
        return cls(*table[np.lexsort(table.T[::-1])].T)

    def keys(self, dataset: BoundDataset, episode_keys: np.ndarray) -> np.ndarray:
        """int64 [N]."""
        index = dataset.index
        offsets = np.cumsum(index.lengths) - index.lengths
        rows = offsets[self.episodes] + self.starts
        spans = np.searchsorted(offsets[index.span_episodes] + index.span_starts, rows, "right") - 1
        stops = dataset.shape.stop(self.starts, index.span_stops[spans], index.lengths[self.episodes])
        last_rows = np.minimum(self.starts + dataset.shape.offsets[-1], stops - 1)
        columns = (episode_keys[self.episodes], self.starts, last_rows, self.augmentations)
        return window_key(*(column.astype(np.uint64) for column in columns)).view(np.int64)


def window_key(episode_key: Bits, start: Bits, last_row: Bits, augmentation: Bits) -> Bits:
    """Of one window, or of uint64 arrays of them. It is part of the stored format."""
    return hash64(hash64(hash64(episode_key, start), last_row), augmentation)


def recipe_facts(recipe: Mixture) -> Facts:
    return _facts(
        recipe, {"video": Video.model_fields.keys() - _AUGMENTATION_KEYS, "window": _WINDOW_KEYS, "batching": True}
    )


def augmentation_facts(recipe: Mixture) -> Facts:
    return _facts(recipe, {"video": _AUGMENTATION_KEYS})


def _facts(recipe: Mixture, keys: dict[str, Any]) -> Facts:
    """A key at its default is left out, so one that a later release adds spoils no store."""
    settings = recipe.model_dump(mode="json", include=keys, exclude_defaults=True)
    return {key: str(value) for key, value in flattened(settings).items()}


def dataset_facts(dataset: BoundDataset) -> Facts:
    robot, embodiment = dataset.robot, dataset.robot.embodiment
    views = [
        view.model_dump(mode="json", exclude={"name", "aliases", "label", "slot"}, exclude_defaults=True)
        | slot.model_dump(mode="json", exclude_defaults=True)
        for view, slot in zip(embodiment.listed_views, embodiment.slots, strict=False)
    ]
    pictures = {"cameras": robot.cameras, "views": views, "blue first": robot.bgr_cameras}
    facts: dict[str, Any] = {"window.rows a step": round(dataset.shape.rows_per_step, 9)} | pictures
    facts |= flattened(dataset.entry.model_dump(include={"video", "window"}, exclude_none=True))
    return {key: json.dumps(value, sort_keys=True) for key, value in facts.items()}


def check_picture_settings(store: Store, mixture: BoundMixture) -> None:
    """Of the recipe, and of those of its datasets that the store knows."""
    manifest = store.manifest
    compared = [("", manifest.facts, recipe_facts(mixture.recipe))]
    if manifest.augmentations:
        compared.append(("", manifest.augmentation_facts or {}, augmentation_facts(mixture.recipe)))
    compared += [
        (f" of {dataset.name}", manifest.datasets[dataset.name], dataset_facts(dataset))
        for dataset in mixture.datasets
        if dataset.name in manifest.datasets
    ]
    for whose, *sides in compared:
        for what, is_window in (("another window", True), ("other pictures", False)):
            then, now = ({key: one[key] for key in one if key.startswith("window.") == is_window} for one in sides)
            refuse_changes(store.storage, what + whose, then, now)


def check_storable(recipe: Mixture) -> None:
    window = recipe.window
    unfit = {"window.history": window.history, "window.goal": window.goal, "window.short: trim": window.short == "trim"}
    unfit |= {"window.offsets": bool(window.offsets), "video.tile: false": not recipe.video.tile}
    for key in filter(unfit.get, unfit):
        raise CotrainError(
            f"`{key}` cannot be had with stored latents, which hold a whole window's canvases and no others.",
            "Remove it, or precompute the text alone.",
        )


class LatentStore:
    def __init__(self, store: Store, mixture: BoundMixture) -> None:
        check_storable(mixture.recipe)
        check_picture_settings(store, mixture)
        manifest = store.manifest
        self.store, self.set = store, manifest.stored_set
        self._records = [records_of(one, read_records(store.storage, one)) for one in mixture.datasets]
        self._episode_keys = [
            episode_keys(records, manifest.datasets.get(one.name))
            for one, records in zip(mixture.datasets, self._records, strict=True)
        ]
        self._mixture, self._datasets = mixture, mixture.datasets
        self._expected: dict[SampleIndex, Callable[[], Tensors | None]] = {}

    def check(self, mixture: BoundMixture) -> None:
        mixture = mixture.drawing_from(self.set)
        for number, dataset in enumerate(mixture.datasets):
            if mixture.mean_shares[number]:
                dataset.require_windows()
            wanted = Windows.wanted(mixture, number)
            if not len(wanted.starts):
                continue
            if dataset.name not in self.store.manifest.datasets:
                known = listing(self.store.manifest.datasets, 8)
                raise self.store.lacking(f"it has no dataset by the `name` {dataset.name}, only {known}.")
            self._check_videos(dataset, np.unique(wanted.episodes), self._records[number])
            if len(absent := np.flatnonzero(~self.store.index.holds(wanted.keys(dataset, self._episode_keys[number])))):
                episode, start = dataset.index.ids[wanted.episodes[absent[0]]], wanted.starts[absent[0]]
                raise self.store.lacking(
                    f"it lacks {len(absent):,} of the {len(wanted.starts):,} windows of {dataset.name}, such as start "
                    f"{start} of episode {episode}. It was left unfinished, or the choice of episodes or starts has "
                    "changed."
                )

    def expect(self, index: SampleIndex) -> None:
        """Begin to read what a batch will soon ask for."""
        if len(self._expected) > _MOST_EXPECTED:  # left by a stream that has jumped
            self._expected.clear()
        self._expected[index] = self.store.read_later(self._key(index))

    def read(self, index: SampleIndex, frames: int) -> RenderResult:
        """The window's tensors. A window whose video was bad is a `DataFault`."""
        if index.episode < 0:
            return RenderResult(np.zeros(frames, bool), (), tensors=self._zeros(index))
        reading = self._expected.pop(index, None)
        tensors = reading() if reading else self.store.read(self._key(index))
        if tensors is None:
            raise self.store.lacking("it lacks this window.")
        if not tensors:
            raise DataFault(
                "the window's video could not be read when the store was made.",
                "Restore the video and run `cotrain precompute latents` again, or leave the episode out with "
                "`exclude_episodes`.",
                file=self.store.storage.location,
            )
        flags = tensors[SHOWN].numpy()[0]
        return RenderResult(flags[:frames], tuple(flags[frames:].tolist()), tensors=_batch_keys(tensors))

    def tensors_if_stored(self, index: SampleIndex) -> Tensors:
        return _batch_keys(self.store.read(self._key(index)) or {})

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_expected": {}}

    def _key(self, index: SampleIndex) -> int:
        last_row = self._datasets[index.dataset].window_rows(index.episode, index.start).steps.item(-1)
        episode_key = self._episode_keys[index.dataset].item(index.episode)
        key = window_key(episode_key, index.start, last_row, index.augmentation)
        return key - (key >> 63 << 64)  # as int64

    def _zeros(self, filler: SampleIndex) -> Tensors:
        """Shaped as a stored window that is like it."""
        index, mixture = self.store.index, self._mixture
        keys: Iterable[int] = [int(index.keys[index.entries["rows"].argmax()])]
        if mixture.recipe.batching == "by_shape":
            held_out = self._datasets[filler.dataset].held_out_windows(mixture.recipe.validation.max_windows)
            windows = (SampleIndex(filler.dataset, *window) for window in held_out)
            keys = (self._key(window) for window in windows if mixture.blocks_of(window) == filler.filler_blocks)
        tensors = next(filter(None, map(self.store.read, keys)), None)
        if not tensors:
            raise self.store.lacking(f"it has no sound window of {mixture.shape_of(filler)} to evaluate.")
        return {name: torch.zeros_like(tensor) for name, tensor in _batch_keys(tensors).items()}

    def _check_videos(self, dataset: BoundDataset, episodes: np.ndarray, stored: np.ndarray) -> None:
        known = episodes[stored["number"][episodes] >= 0]
        then, now = stored[known], current_records(dataset, known, stored)
        if not len(changed := known[(now["place"] != then["place"]) | (now["content"] != then["content"])]):
            return
        episodes_named = f"episode(s) {listing(dataset.index.ids[changed], 8)}"
        if are_gone(dataset, int(changed[0])):
            raise CotrainError(
                f"the store may be stale: the videos of {dataset.name} are gone, and the numbers or instructions in "
                f"use have changed, in {episodes_named}.",
                "Restore the videos and run `cotrain precompute latents` again, which encodes only those that differ.",
                file=self.store.storage.location,
            )
        raise self.store.lacking(f"the videos of {dataset.name} have changed, in {episodes_named}.")


def _batch_keys(tensors: Tensors) -> Tensors:
    return {name: tensor[0] for name, tensor in tensors.items() if name != SHOWN}
