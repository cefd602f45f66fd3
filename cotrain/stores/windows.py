"""The finite set of windows that a store of latents holds, their keys, and all that decides their pictures."""

import json
from typing import Any, NamedTuple, Self

import numpy as np

from cotrain.arrays import flattened
from cotrain.errors import CotrainError
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.mixture import Mixture, Video
from cotrain.sampling.shuffling import Bits, hash64
from cotrain.stores.manifest import Facts, refuse_changes
from cotrain.stores.store import Store

_WINDOW_KEYS = {"blocks", "block_steps", "frame_stride"}
_AUGMENTATION_KEYS = {"augment", "jitter", "exterior_dropout"}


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
    return _facts(recipe, {"video": Video.model_fields.keys() - _AUGMENTATION_KEYS, "window": _WINDOW_KEYS})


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
    facts = {"window.rows a step": round(dataset.shape.rows_per_step, 9)} | pictures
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
    for key in filter(unfit.get, unfit):
        raise CotrainError(
            f"`{key}` cannot be had with stored latents, which hold a whole window's frames and no others.",
            "Remove it, or precompute the text alone.",
        )
