"""Encode a stated set of a recipe's windows."""

import heapq
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from cotrain.errors import CotrainError, DataFault, listing
from cotrain.loader.distributed import Ranks, from_every_rank
from cotrain.loader.metrics import FaultLog
from cotrain.loader.pool import Future, Pool
from cotrain.loader.prefetch import pool_for, samples_ahead
from cotrain.loader.sample import SampleLoader, fetch_row, memory_shape, render_row
from cotrain.precompute.encoders import Encoder
from cotrain.precompute.running import Entries, Run, Summary, ranks_together, size_of
from cotrain.recipe.loading import MixtureLike, load_mixture
from cotrain.recipe.mixture import Mixture
from cotrain.samples.scene import RenderResult
from cotrain.sampling.sampler import SampleIndex
from cotrain.sampling.windows import StoredSet
from cotrain.stores.latents import LATENTS, SHOWN
from cotrain.stores.shards import DTYPES, Tensors
from cotrain.stores.store import Store
from cotrain.stores.videos import (
    current_records,
    episode_keys,
    read_records,
    record_name,
    records_file,
    records_of,
)
from cotrain.stores.windows import (
    Windows,
    augmentation_facts,
    check_picture_settings,
    check_storable,
    dataset_facts,
    recipe_facts,
)

EVERY = 8  # by default
_TILE_STEPS = 96  # of starts that go to one rank, which then reads one stretch of a file
_TRIALS = 16


class Window(NamedTuple):
    key: int
    start: int
    augmentation: int


@dataclass(frozen=True)
class Tile:
    """Windows of one episode that lie close together, in the batches that are encoded at once."""

    dataset: int
    episode: int
    batches: list[list[Window]]


class Rendered(NamedTuple):
    tile: Tile
    windows: list[Window]
    images: np.ndarray  # uint8 [B, T, H, W, 3]
    shown: list[RenderResult | DataFault]


def tiles_of(
    dataset: int, windows: Windows, keys: np.ndarray, chosen: np.ndarray, tile_steps: int, batch_size: int
) -> Iterator[Tile]:
    """Batches are cut from all windows, so that a run which was killed encodes the same ones as one that was not."""
    is_edge = (np.diff(windows.episodes) != 0) | (np.diff(windows.starts // tile_steps) != 0)
    for first, stop in pairwise([0, *(np.flatnonzero(is_edge) + 1).tolist(), len(keys)]):
        if chosen[first:stop].any():
            cuts = [slice(at, min(at + batch_size, stop)) for at in range(first, stop, batch_size)]
            columns = (keys, windows.starts, windows.augmentations)
            batches = [list(map(Window, *(one[cut][chosen[cut]].tolist() for one in columns))) for cut in cuts]
            yield Tile(dataset, int(windows.episodes[first]), list(filter(None, batches)))


def rendered(recipe: Mixture, pool: Pool, tiles: Iterable[Tile]) -> Iterator[Rendered]:
    waiting: deque[tuple[Tile, list[Window], list[Future]]] = deque()
    for tile in tiles:
        for windows in tile.batches:
            lease = pool.buffers.lease(memory_shape(recipe, len(windows)))
            pool.collect()
            futures = []
            for row, (key, start, augmentation) in enumerate(windows):
                index = SampleIndex(tile.dataset, tile.episode, start, augmentation)
                futures.append(pool.submit(render_row, lease, index, row, key, early=fetch_row))
            waiting.append((tile, windows, futures))
            if (len(waiting) - 1) * len(windows) > samples_ahead(pool):
                yield _finished(*waiting.popleft())
    while waiting:
        yield _finished(*waiting.popleft())


def _finished(tile: Tile, windows: list[Window], futures: list[Future]) -> Rendered:
    return Rendered(tile, windows, futures[0].memory, [future.result() for future in futures])


@dataclass(frozen=True)
class _Wanted:
    """Of one dataset."""

    windows: Windows
    keys: np.ndarray  # int64 [N]
    records: np.ndarray  # RECORD: of its videos now, with those of episodes that only other recipes use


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
    check_storable(loaded := load_mixture(recipe))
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
        drawing = run.mixture.drawing_from(stored_set)
        wanted = [
            _wanted(run, store, number, Windows.wanted(drawing, number)) for number in range(len(drawing.datasets))
        ]

        keys = np.concatenate([one.keys for one in wanted])
        is_first = np.isin(np.arange(len(keys)), np.unique(keys, return_index=True)[1])  # datasets may share videos
        is_stored = store.index.holds_sound(keys)  # a bad window is tried again
        is_new = is_first & ~is_stored
        size = _entry_bytes(run, store, model, wanted, [is_stored, is_new])
        summary = Summary(run.storage.location, int(is_first.sum()), int(is_new.sum()), int(is_new.sum()) * size)
        run.announce(summary, f"windows ({stored_set})")
        if dry_run:
            return summary

        def own_tiles() -> Iterator[Tile]:
            return _share(_tiles(wanted, is_new, batch_size), run.ranks)

        datasets, faults = run.mixture.datasets, FaultLog(run.mixture)
        files = {record_name(dataset): records_file(one.records) for dataset, one in zip(datasets, wanted, strict=True)}
        shares = [part.sum() / max(is_new.sum(), 1) for part in _by_dataset(is_new, wanted)]
        with closing(pool_for(SampleLoader(run.mixture), run.ranks, shares)) as pool:
            batches = (_checked(run, one, wanted, faults) for one in rendered(run.mixture.recipe, pool, own_tiles()))
            count = sum(len(tile.batches) for tile in own_tiles())
            run.write(store, summary, files, (_encoded(model, one, run.device) for one in batches), count)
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


def _wanted(run: Run, store: Store, number: int, windows: Windows) -> _Wanted:
    dataset = run.mixture.datasets[number]
    before = read_records(run.storage, dataset)
    episodes = np.array_split(np.unique(windows.episodes), run.ranks.world_size)[run.ranks.rank]
    now = np.concatenate(from_every_rank(current_records(dataset, episodes, records_of(dataset, before))))
    records = np.sort(np.concatenate([before[~np.isin(before["number"], now["number"])], now]), order="number")
    keys = episode_keys(records_of(dataset, records), store.manifest.datasets[dataset.name])
    return _Wanted(windows, windows.keys(dataset, keys), records)


def _tiles(wanted: list[_Wanted], chosen: np.ndarray, batch_size: int) -> Iterator[Tile]:
    """`chosen` is bool, over the windows of all datasets."""
    for number, (one, part) in enumerate(zip(wanted, _by_dataset(chosen, wanted), strict=True)):
        yield from tiles_of(number, one.windows, one.keys, part, _TILE_STEPS, batch_size)


def _by_dataset(chosen: np.ndarray, wanted: list[_Wanted]) -> list[np.ndarray]:
    return np.split(chosen, np.cumsum([len(dataset.keys) for dataset in wanted])[:-1])


def _share(tiles: Iterable[Tile], ranks: Ranks) -> Iterator[Tile]:
    """This rank's. Each tile goes to the rank that has the fewest windows so far."""
    loads = [(0, rank) for rank in range(ranks.world_size)]
    for tile in tiles:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sum(map(len, tile.batches)), rank))
        if rank == ranks.rank:
            yield tile


def _entry_bytes(run: Run, store: Store, encoder: Encoder, wanted: list[_Wanted], choices: list[np.ndarray]) -> int:
    """From a trial of the encoder: on a stored window, to compare the two, or else on a new one."""
    pool = Pool(SampleLoader(run.mixture), workers=0, time_limit_s=0)
    for chosen in choices:
        for tile in islice(_tiles(wanted, chosen, batch_size=1), _TRIALS):
            try:
                [trial] = rendered(run.mixture.recipe, pool, [Tile(tile.dataset, tile.episode, tile.batches[:1])])
            except CotrainError:
                if chosen is choices[-1]:
                    raise
                continue  # its dataset's videos are gone, which matters only if it has new windows
            [(key, tensors)] = _encoded(encoder, trial, run.device)
            if tensors:
                run.check_same_output(store, key, tensors)
                return size_of(tensors)
    return 0


def _checked(run: Run, batch: Rendered, wanted: list[_Wanted], faults: FaultLog) -> Rendered:
    """A bad window is stored as bad, and training puts another in its place."""
    dataset, episode = run.mixture.datasets[batch.tile.dataset], batch.tile.episode
    number = int(dataset.index.ids[episode])
    for shown in batch.shown:
        if isinstance(shown, RenderResult):
            faults.tolerate(shown.adjustments)
            continue
        recorded = records_of(dataset, wanted[batch.tile.dataset].records)[episode]
        [now] = current_records(dataset, np.array([episode]), records_of(dataset, np.zeros(0, recorded.dtype)))
        if now["content"] != recorded["content"]:  # or it would stay bad once the video is back
            raise CotrainError(shown.cause, "New windows need their videos. Restore them.", dataset=dataset.name)
        faults.lose(shown.about(dataset=dataset.name, episode=number))
    return batch


@torch.no_grad()
def _encoded(encoder: Encoder, batch: Rendered, device: torch.device) -> Entries:
    entries: dict[int, Tensors] = {window.key: {} for window in batch.windows}
    sound = {row: shown for row, shown in enumerate(batch.shown) if not isinstance(shown, DataFault)}
    if sound:
        tensors = _named(encoder, encoder.encode(torch.from_numpy(batch.images[list(sound)]).to(device)), len(sound))
        for nth, (row, shown) in enumerate(sound.items()):
            own = {name: tensor[nth : nth + 1].clone() for name, tensor in tensors.items()}
            entries[batch.windows[row].key] = own | {SHOWN: torch.tensor([[*shown.frames.tolist(), *shown.views]])}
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
