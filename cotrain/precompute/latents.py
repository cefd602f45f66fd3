"""Encode a stated set of a recipe's windows."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch

from cotrain.arrays import evenly
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.loader.metrics import FaultLog
from cotrain.loader.pool import Pool
from cotrain.loader.prefetch import pool_for
from cotrain.loader.sample import SampleLoader
from cotrain.mixture.fine_tuning import load_recipe
from cotrain.precompute.encoders import Encoder
from cotrain.precompute.run import Entries, Rendered, Run, Summary, ranks_together, rendered, size_of
from cotrain.recipe.loading import MixtureLike
from cotrain.recipe.mixture import Mixture
from cotrain.samples.canvas_spec import RenderResult
from cotrain.sampling.windows import StoredSet
from cotrain.stores.latents import (
    LATENTS,
    SHOWN,
    Windows,
    augmentation_facts,
    check_picture_settings,
    check_storable,
    dataset_facts,
    recipe_facts,
)
from cotrain.stores.staleness import (
    current_records,
    record_name,
    records_file,
    records_of,
)
from cotrain.stores.store import DTYPES, Store, Tensors

EVERY = 8  # by default
_TRIALS = 16


def precompute_latents(
    recipe: MixtureLike,
    encoder: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    every: int | None = None,
    augmentations: int | None = None,
    batch_size: int = 1,
    precision: str | None = None,
    device: str | torch.device | None = None,
    dry_run: bool = False,
) -> Summary:
    """Add to a store the windows that it lacks. In a process group, or under torchrun, every rank must call this.

    Args:
        every: Take every so many starts. By default as the store does, or else 8.
        augmentations: Random crops and jitters of each window. With 0 it is stored once, as evaluation shows it. By
            default as the store has it, or else 0.
        batch_size: Windows that are encoded at once. The rest are as for `precompute_text`.
    """
    check_storable(loaded := load_recipe(recipe))
    with ranks_together():
        run = Run("latents", loaded, output, device)
        stored_set = _stored_set(run, loaded, every, augmentations)
        model, store = run.open(os.fspath(encoder or ""), precision, recipe_facts(loaded))
        manifest = store.manifest.with_changes(**stored_set._asdict())
        if stored_set.augmentations and manifest.augmentation_facts is None:
            manifest = manifest.with_changes(augmentation_facts=augmentation_facts(loaded))
        facts = {dataset.name: dataset_facts(dataset) for dataset in run.mixture.datasets}
        store.manifest = manifest.with_changes(datasets=facts | manifest.datasets)
        check_picture_settings(store, run.mixture)
        drawing, datasets = run.mixture.drawing_from(stored_set), run.mixture.datasets
        wanted = (_wanted(run, store, number, Windows.wanted(drawing, number)) for number in range(len(datasets)))
        tables, records = zip(*wanted, strict=True)
        windows = np.concatenate(tables)

        keys = windows[:, -1]
        is_first = np.isin(np.arange(len(keys)), np.unique(keys, return_index=True)[1])  # datasets may share videos
        is_stored = store.index.holds_sound(keys)  # a bad window is tried again
        is_new = is_first & ~is_stored
        size = _entry_bytes(run, store, model, windows[is_stored], windows[is_new])
        summary = Summary(run.storage.location, int(is_first.sum()), int(is_new.sum()), int(is_new.sum()) * size)
        run.announce(summary, f"windows ({stored_set})")
        if dry_run:
            return summary

        # Cut from all windows, so that a run which was killed encodes the same batches as one that was not.
        firsts = np.unique(np.flatnonzero(is_new) // batch_size)[run.ranks.rank :: run.ranks.world_size] * batch_size
        own = (windows[first : first + batch_size][is_new[first : first + batch_size]] for first in firsts)
        files = {record_name(dataset): records_file(its) for dataset, its in zip(datasets, records, strict=True)}
        shares = np.bincount(windows[is_new, 0], minlength=len(datasets)) / max(is_new.sum(), 1)
        faults = FaultLog(run.mixture)
        with closing(pool_for(SampleLoader(run.mixture), run.ranks, shares.tolist())) as pool:
            batches = (_checked(run, batch, records, faults) for batch in rendered(run.mixture, pool, own))
            run.write(store, summary, files, (_encoded(model, batch, run.device) for batch in batches), len(firsts))
        return summary


def _stored_set(run: Run, recipe: Mixture, every: int | None, augmentations: int | None) -> StoredSet:
    before = run.stored.stored_set if run.stored else StoredSet(EVERY, 0)
    chosen = StoredSet(
        before.every if every is None else every,
        before.augmentations if augmentations is None else augmentations,
        before.late_starts,
    )
    if chosen.every < 1 or not 0 <= chosen.augmentations <= 1024:
        raise CotrainError(f"Cannot store {chosen}.", "Give `every` from 1, and `augmentations` from 0 to 1024.")
    if chosen.augmentations > 1 and not (recipe.video.augment or recipe.video.exterior_dropout):
        raise CotrainError(
            f"With `video.augment: false`, the {chosen.augmentations} augmentations of a window would all be the same.",
            "Turn it on, or give --augmentations 0.",
        )
    return chosen


def _wanted(run: Run, store: Store, number: int, windows: Windows) -> tuple[np.ndarray, np.ndarray]:
    """One dataset's windows, as in `Rendered`; and the records of its videos now, with those of other recipes."""
    dataset = run.mixture.datasets[number]
    keys, records = run.video_keys(store, dataset, np.unique(windows.episodes))
    table = np.column_stack([np.full(len(windows.starts), number), *windows, windows.keys(dataset, keys)])
    if run.mixture.recipe.batching == "by_shape":  # a shard holds one shape
        table = table[np.argsort([-dataset.real_blocks(*window) for window in table[:, 1:3].tolist()], kind="stable")]
    return table, records


def _entry_bytes(run: Run, store: Store, encoder: Encoder, stored: np.ndarray, new: np.ndarray) -> int:
    """From a trial of the encoder: on a stored window, to compare the two, or else on a new one."""
    pool = Pool(SampleLoader(run.mixture), workers=0, time_limit_s=0)
    for windows in (stored, new):
        for window in windows[evenly(len(windows), _TRIALS)]:
            try:
                [trial] = rendered(run.mixture, pool, [window[None]])
            except CotrainError:
                if windows is new:
                    raise
                continue  # its dataset's videos are gone, which matters only if it has new windows
            [(key, tensors)] = _encoded(encoder, trial, run.device)
            if tensors:
                run.check_same_output(store, key, tensors)
                return size_of(tensors)
    return 0


def _checked(run: Run, batch: Rendered, records: Sequence[np.ndarray], faults: FaultLog) -> Rendered:
    """A bad window is stored as bad, and training puts another in its place."""
    for (number, episode, *_), result in zip(batch.windows.tolist(), batch.results, strict=True):
        if isinstance(result, RenderResult):
            faults.tolerate(result.adjustments)
            continue
        dataset = run.mixture.datasets[number]
        recorded = records_of(dataset, records[number])[episode]
        [now] = current_records(dataset, np.array([episode]), records_of(dataset, np.zeros(0, recorded.dtype)))
        if now["content"] != recorded["content"]:  # or it would stay bad once the video is back
            raise CotrainError(result.cause, "New windows need their videos. Restore them.", dataset=dataset.name)
        faults.lose(result.about(dataset=dataset.name, episode=int(dataset.index.ids[episode])))
    return batch


@torch.no_grad()
def _encoded(encoder: Encoder, batch: Rendered, device: torch.device) -> Entries:
    keys = batch.windows[:, -1].tolist()
    entries: dict[int, Tensors] = {key: {} for key in keys}
    sound = {row: shown for row, shown in enumerate(batch.results) if not isinstance(shown, DataFault)}
    if sound:
        tensors = _named(encoder, encoder.encode(torch.from_numpy(batch.images[list(sound)]).to(device)), len(sound))
        for nth, (row, shown) in enumerate(sound.items()):
            own = {name: tensor[nth : nth + 1].clone() for name, tensor in tensors.items()}
            entries[keys[row]] = own | {SHOWN: torch.tensor([[*shown.frames.tolist(), *shown.views]])}
    return list(entries.items())


def _named(encoder: Encoder, output: Any, size: int) -> Tensors:
    """By batch key, on the CPU."""
    name, given = encoder.identity.name, output if isinstance(output, Mapping) else {LATENTS: output}
    if LATENTS not in given:
        raise CotrainError(f"encoder {name}: returned {listing(given)}.", f"Call the main tensor {LATENTS!r}.")
    tensors = {}
    for key, tensor in given.items():
        is_fit = isinstance(tensor, torch.Tensor) and tensor.dtype in DTYPES.values() and tensor.numel()
        if not is_fit or tensor.shape[:1] != (size,):
            found = (
                f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            )
            raise CotrainError(
                f"encoder {name}: returned {found} as {key!r}, for {size} window(s).",
                "Return a tensor whose first axis is the batch, or a dict of them.",
            )
        if not tensor.isfinite().all():
            raise CotrainError(f"encoder {name}: returned NaN or infinity as {key!r}.", "Run it in float32.")
        tensors[key if key == LATENTS else f"{LATENTS}.{key}"] = tensor.cpu().contiguous()
    return tensors
