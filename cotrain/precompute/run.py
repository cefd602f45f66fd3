"""What all kinds of precomputing do: open the store, share the work among ranks, and write it down.

Every file is written whole, so a kill loses only what was still in memory.
"""

import logging
import os
import shutil
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from rich.filesize import decimal

from cotrain.errors import CotrainError, DataFault, brief
from cotrain.loader.distributed import Ranks, from_every_rank, on_first_rank
from cotrain.loader.pool import Future, Pool
from cotrain.loader.prefetch import samples_ahead
from cotrain.loader.sample import fetch_row, memory_shape, render_row
from cotrain.loader.set_up import set_up_together
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.mixture import BoundMixture
from cotrain.output import refuse_inside
from cotrain.precompute.encoders import Encoder, load_encoder
from cotrain.progress import tracked_or_logged
from cotrain.recipe.loading import folder_or_name, path_or_address
from cotrain.recipe.mixture import Mixture
from cotrain.samples.canvas_spec import RenderResult
from cotrain.sampling.sampler import SampleIndex
from cotrain.set_up_cache import Answers
from cotrain.storage.addresses import is_remote, storage_at, write_file
from cotrain.storage.base import Storage
from cotrain.stores.staleness import current_records, episode_keys, read_records, records_of
from cotrain.stores.store import (
    MANIFEST,
    Facts,
    Manifest,
    Store,
    StoreKind,
    Tables,
    Tensors,
    index_file,
    name_by_content,
    packed,
    read_manifest,
    stale,
)

log = logging.getLogger(__name__)

Entries = list[tuple[int, Tensors]]  # of one batch, by key
_LONGEST_WAIT = timedelta(days=30)
_MOST_DRIFT = 0.03  # of an output's norm: more than another GPU or bfloat16 makes, less than another model
_SHARD_BYTES = 256 << 20
_LEAST_WAIT_S = 1.0
_MOST_LOST = 0.1  # of the time spent so far


@dataclass(frozen=True)
class Summary:
    """Of all ranks together."""

    location: str
    entries: int  # that the recipe needs
    new_entries: int  # that the store lacked
    new_bytes: int


class Rendered(NamedTuple):
    windows: np.ndarray  # int64 [B, 5]: each one's dataset, episode, start, augmentation and key
    images: np.ndarray  # uint8 [B, T, H, W, 3]
    results: list[RenderResult | DataFault]


class Run:
    """One rank's part. Every rank must make the same calls."""

    def __init__(
        self, kind: StoreKind, recipe: Mixture, output: str | os.PathLike[str] | None, device: str | torch.device | None
    ) -> None:
        self.kind, self._named = kind, getattr(recipe.precomputed, f"{kind}_encoder", None)
        if not (address := os.fspath(output or getattr(recipe.precomputed, kind) or "")):
            raise CotrainError("No store is named.", f"Give -o FOLDER, or set `precomputed.{kind}` in the recipe.")
        self.storage = storage_at(path_or_address(address, Path.cwd()), recipe.on_error.retry_seconds)
        self.ranks, self.device = Ranks.of_process(), _device(device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # or every rank's pinned memory and collectives would go to the first
        plain = recipe.without_stores
        self.mixture = set_up_together(plain, Answers(), lambda: BoundMixture.open(plain))
        refuse_inside(self.storage.location, [dataset.entry.path for dataset in self.mixture.datasets])
        self.stored = read_manifest(self.storage, kind)
        if not self.stored and any(PurePosixPath(name).name[0] != "." for name in self.storage.names()):
            raise CotrainError("holds files, and is no store.", "Choose a new folder.", file=self.storage.location)

    def open(self, encoder: str, precision: str | None, facts: Facts) -> tuple[Encoder, Store]:
        """By default with the encoder that the recipe names, or else the one that the store was begun with."""
        before = self.stored and self.stored.encoder
        if not (name := (encoder and folder_or_name(encoder, Path.cwd())) or self._named or (before and before.name)):
            option = "--model" if self.kind == "actions" else "--encoder: a hub name, a folder, or"
            raise CotrainError("No encoder is named.", f"Give {option} module:callable.")
        precision = precision or (before.precision if before and ":" not in name else None)
        loaded = load_encoder(name, self.kind, self.device, precision)
        now = loaded.identity
        if before and (before.fact, before.precision) != (now.fact, now.precision):
            raise stale(self.storage, "another encoder", f"\n  encoder: {before} -> {now}")
        manifest = (
            self.stored.with_changes(encoder=now) if self.stored else Manifest(kind=self.kind, encoder=now, facts=facts)
        )
        return loaded, Store(self.storage, manifest)

    def video_keys(self, store: Store, dataset: BoundDataset, episodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each episode's key, int64 [E]; and the records of these episodes' videos now, with those of other recipes."""
        before = read_records(self.storage, dataset)
        own = np.array_split(episodes, self.ranks.world_size)[self.ranks.rank]
        now = np.concatenate(from_every_rank(current_records(dataset, own, records_of(dataset, before))))
        records = np.sort(np.concatenate([before[~np.isin(before["number"], now["number"])], now]), order="number")
        return episode_keys(records_of(dataset, records), store.manifest.datasets[dataset.name]), records

    def check_same_output(self, store: Store, key: int, tensors: Tensors) -> None:
        """Only its output shows that an encoder of the user's own has changed."""
        stored = store.read(key) or {}
        for name in sorted(stored.keys() | tensors.keys()) if stored else ():
            then, now = stored.get(name), tensors.get(name)
            if then is None or now is None or (then.shape, then.dtype) != (now.shape, now.dtype):
                change = " -> ".join("none" if one is None else f"{one.dtype} {list(one.shape)}" for one in (then, now))
            elif (drift := (now.double() - then.double()).nan_to_num().norm()) > _MOST_DRIFT * (
                size := then.double().nan_to_num().norm()
            ):
                change = f"the same input gives an output that differs by {drift / size:.0%}"
            else:
                continue
            raise stale(self.storage, "another encoder", f"\n  encoder's {name}: {change}")

    def announce(self, summary: Summary, what: str) -> None:
        if self.ranks.rank == 0:
            log.info(
                "The recipe has %s %s. %s are not yet in %s, and will take %s.",
                *(f"{summary.entries:,}", what, f"{summary.new_entries:,}", summary.location),
                decimal(summary.new_bytes),
            )

    def write(
        self, store: Store, summary: Summary, files: dict[str, bytes], batches: Iterable[Entries], count: int
    ) -> None:
        """`files` are the store's own, beside its manifest. `batches` are this rank's, and `count` is of them."""
        writer = ShardWriter(self.storage, {} if self.ranks.rank else store.index.unindexed)
        # The process group's own timeout would end a rank that is done while it waits for the slowest.
        patient = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT) if self.ranks.world_size > 1 else None
        from_every_rank(None)  # all have seen the store as it was, so they share the work out alike
        on_first_rank(lambda: self._begin(store.manifest, summary, files))
        for entries in batches if self.ranks.rank else tracked_or_logged(batches, f"Encoding {self.kind}", count):
            writer.add(entries)
        writer.close()
        if patient:
            dist.barrier(patient)
            dist.destroy_process_group(patient)

    def _begin(self, manifest: Manifest, summary: Summary, files: dict[str, bytes]) -> None:
        if not is_remote(location := self.storage.location):
            free = shutil.disk_usage(next(filter(Path.exists, [Path(location), *Path(location).parents]))).free
            if free < summary.new_bytes:
                raise CotrainError(
                    f"its disk has {decimal(free)} free, and {decimal(summary.new_bytes)} are needed.",
                    "Choose another place, or store fewer windows with --every.",
                    file=location,
                )
        for name, content in {MANIFEST: manifest.model_dump_json(indent=1).encode(), **files}.items():
            write_file(location, name, content, self.storage.retry_seconds)


def rendered(mixture: BoundMixture, pool: Pool, batches: Iterable[np.ndarray]) -> Iterator[Rendered]:
    """Each batch is int64 [B, 5], as in `Rendered`. One of several shapes is cut up."""
    waiting: deque[tuple[np.ndarray, list[Future]]] = deque()

    def finished() -> Rendered:
        windows, futures = waiting.popleft()
        return Rendered(windows, futures[0].memory, [future.result() for future in futures])

    def shape(window: np.ndarray) -> object:
        return mixture.shape_of(SampleIndex(*window[:-1].tolist()))

    for windows in (np.array(list(alike)) for batch in batches for _, alike in groupby(batch, shape)):
        pool.collect()
        indices = [SampleIndex(*window) for window in windows[:, :-1].tolist()]
        submit = partial(pool.submit, render_row, pool.buffers.lease(memory_shape(mixture, indices)), early=fetch_row)
        waiting.append((windows, [submit(index, row, windows.item(row, -1)) for row, index in enumerate(indices)]))
        if (len(waiting) - 1) * len(windows) > samples_ahead(pool):
            yield finished()
    while waiting:
        yield finished()


@contextmanager
def ranks_together() -> Iterator[None]:
    """Under torchrun, a process group for as long as it lasts, unless there is one."""
    if Ranks.of_process().world_size == 1 or dist.is_initialized():
        yield
        return
    dist.init_process_group("gloo", timeout=_LONGEST_WAIT)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _device(chosen: str | torch.device | None) -> torch.device:
    if chosen is None:
        gpus = torch.cuda.device_count()  # a launcher may show each rank only its own
        return torch.device(f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}" if gpus else "cpu")
    try:
        return torch.empty(0, device=chosen).device
    except (RuntimeError, AssertionError) as error:
        raise CotrainError(f"The device {chosen} cannot be used ({brief(error)}).", "Leave that option out.") from None


class ShardWriter:
    def __init__(self, storage: Storage, unindexed: Tables) -> None:
        self._storage, self._tables = storage, dict(unindexed)
        self._waiting: list[tuple[int, Tensors]] = []
        self._bytes = 0
        self._form: dict[str, object] = {}
        self._began = self._flushed = time.monotonic()

    def add(self, entries: list[tuple[int, Tensors]]) -> None:
        """Those of one batch, which are stored all or none."""
        for _, tensors in filter(lambda entry: entry[1], entries):
            form: dict[str, object] = {name: (tensor.dtype, tensor.shape[1:]) for name, tensor in tensors.items()}
            if form != self._form:  # a shard's rows are all alike
                self.flush()
            self._bytes, self._form = self._bytes + size_of(tensors), form
        self._waiting += entries
        now = time.monotonic()
        if self._bytes >= _SHARD_BYTES or now - self._flushed > max(_LEAST_WAIT_S, _MOST_LOST * (now - self._began)):
            self.flush()

    def close(self) -> None:
        self.flush()
        if self._tables:
            self._write("index", index_file(self._tables))

    def flush(self) -> None:
        if self._waiting:
            content, table = packed(self._waiting)
            self._tables[self._write("shards", content)] = table
        self._waiting, self._bytes, self._flushed = [], 0, time.monotonic()

    def _write(self, folder: str, content: bytes) -> str:
        name = name_by_content(folder, content)
        write_file(self._storage.location, name, content, self._storage.retry_seconds)
        return name


def size_of(tensors: Tensors) -> int:
    """In bytes."""
    return sum(tensor.nbytes for tensor in tensors.values())
