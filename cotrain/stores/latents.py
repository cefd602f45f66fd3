"""Stored latents of a mixture's windows, which stand in for rendering them."""

from collections.abc import Callable

import numpy as np
import torch

from cotrain.errors import CotrainError, DataFault, listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.mixture import BoundMixture
from cotrain.samples.scene import RenderResult
from cotrain.sampling.sampler import SampleIndex
from cotrain.stores.shards import Tensors
from cotrain.stores.store import Store
from cotrain.stores.videos import are_gone, current_records, episode_keys, read_records, records_of
from cotrain.stores.windows import Windows, check_picture_settings, check_storable, window_key

LATENTS = "latents"
SHOWN = "shown"  # bool [1, T + views]: `RenderResult.frames`, and then its `views`
_MOST_EXPECTED = 1024  # windows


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
        self._datasets = mixture.datasets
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

    def read(self, index: SampleIndex) -> RenderResult:
        """The window's tensors. A window whose video was bad is a `DataFault`."""
        frames = self._datasets[index.dataset].shape.window.frames
        if index.episode < 0:
            return RenderResult(np.zeros(frames, bool), (), tensors=self._zeros())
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

    def _zeros(self) -> Tensors:
        index = self.store.index
        tensors = self.store.read(int(index.keys[index.entries["rows"].argmax()])) or {}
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
