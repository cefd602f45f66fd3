"""What both kinds of precomputing do: open the store, share the work among ranks, and write it down."""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path, PurePosixPath

import torch
import torch.distributed as dist
from rich.filesize import decimal

from cotrain.answers import Answers
from cotrain.errors import CotrainError, brief
from cotrain.loader.distributed import Ranks, from_every_rank, on_first_rank
from cotrain.loader.opening import set_up_together
from cotrain.mixture.mixture import BoundMixture
from cotrain.output import refuse_inside
from cotrain.precompute.encoders import Encoder, load_encoder
from cotrain.precompute.writing import ShardWriter
from cotrain.progress import tracked_or_logged
from cotrain.recipe.loading import folder_or_name, path_or_address
from cotrain.recipe.mixture import Mixture
from cotrain.storage.addresses import is_remote, storage_at, write_file
from cotrain.stores.manifest import MANIFEST, Facts, Kind, Manifest, read_manifest, stale
from cotrain.stores.shards import Tensors
from cotrain.stores.store import Store

log = logging.getLogger(__name__)

Entries = list[tuple[int, Tensors]]  # of one batch, by key
_LONGEST_WAIT = timedelta(days=30)
_MOST_DRIFT = 0.03  # of an output's norm: more than another GPU or bfloat16 makes, less than another model


@dataclass(frozen=True)
class Summary:
    """Of all ranks together."""

    location: str
    entries: int  # that the recipe needs
    new_entries: int  # that the store lacked
    new_bytes: int


class Run:
    """One rank's part. Every rank must make the same calls."""

    def __init__(
        self, kind: Kind, recipe: Mixture, output: str | os.PathLike[str] | None, device: str | torch.device | None
    ) -> None:
        self.kind, self._named = kind, getattr(recipe.precomputed, f"{kind}_encoder")
        if not (address := os.fspath(output or getattr(recipe.precomputed, kind) or "")):
            raise CotrainError("No store is named.", f"Give -o FOLDER, or set `precomputed.{kind}` in the recipe.")
        self.storage = storage_at(path_or_address(address, Path.cwd()), recipe.on_error.retry_seconds)
        self.ranks, self.device = Ranks.of_process(), _device(device)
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
            raise CotrainError("No encoder is named.", "Give --encoder: a hub name, a folder, or module:callable.")
        precision = precision or (before.precision if before and ":" not in name else None)
        loaded = load_encoder(name, self.kind, self.device, precision)
        now = loaded.identity
        if before and (before.fact, before.precision) != (now.fact, now.precision):
            raise stale(self.storage, "another encoder", f"\n  encoder: {before} -> {now}")
        manifest = (
            self.stored.with_changes(encoder=now) if self.stored else Manifest(kind=self.kind, encoder=now, facts=facts)
        )
        return loaded, Store(self.storage, manifest)

    def check_same_output(self, store: Store, key: int, tensors: Tensors) -> None:
        """Only its output shows that an encoder of the user's own has changed."""
        stored = store.read(key) or {}
        for name in sorted(stored.keys() | tensors.keys()) if stored else ():
            then, now = stored.get(name), tensors.get(name)
            if then is None or now is None or (then.shape, then.dtype) != (now.shape, now.dtype):
                change = " -> ".join("none" if one is None else f"{one.dtype} {list(one.shape)}" for one in (then, now))
            elif (drift := (now.double() - then.double()).norm()) > _MOST_DRIFT * (size := then.double().norm()):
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
        return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=chosen).device
    except (RuntimeError, AssertionError) as error:
        raise CotrainError(f"The device {chosen} cannot be used ({brief(error)}).", "Leave that option out.") from None
