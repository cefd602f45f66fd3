"""Whether the encoder and the videos are still those that a store was made from."""

import hashlib
import io
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from cotrain.arrays import evenly
from cotrain.cache import cached, digest
from cotrain.errors import DataFault, listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.storage.addresses import storage_at
from cotrain.storage.base import File, Missing, Storage
from cotrain.storage.local import local_file
from cotrain.stores.store import (
    SUFFIX,
    EncoderIdentity,
    Facts,
    Store,
    StoreKind,
    damaged,
    read_manifest,
    refuse_changes,
    stale,
)
from cotrain.video.decode import Video
from cotrain.video.frames import EpisodeRows, Footage

_PIECES, _PIECE_BYTES = 16, 1 << 16
SUBFOLDERS: dict[StoreKind, str] = {"text": "text_encoder", "latents": "vae"}  # in a pipeline of diffusers

# For each episode, by its own number: keys of where in its files it lies, of their sizes and times, of their bytes,
# and of its table, which speaks for the videos once they are gone.
RECORD = np.dtype([(name, np.int64) for name in ("number", "place", "stamp", "content", "table")])
_READS_AT_ONCE = 16


def content_digest(file: File) -> str:
    """Of its size and of a mebibyte spread evenly over it, so a copy has the same."""

    def read(content: io.RawIOBase) -> str:
        size, pieces = content.seek(0, io.SEEK_END), []
        for number in evenly(-(-size // _PIECE_BYTES), _PIECES).tolist():
            content.seek(number * _PIECE_BYTES)
            pieces.append(np.frombuffer(content.read(_PIECE_BYTES) or b"", np.uint8))
        return digest(size, *pieces)

    return file.read_with(read)


def key_of(*parts: object) -> int:
    """An int64 that stands for JSON-like values."""
    return int.from_bytes(bytes.fromhex(digest(*parts))[:8], "little", signed=True)


def encoder_folder(folder: Path, kind: StoreKind) -> Path:
    return folder / SUBFOLDERS[kind] if (folder / SUBFOLDERS[kind]).is_dir() else folder


def weights_digest(folder: Path) -> str | None:
    """None if it holds no weights."""
    weights = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*.bin"))
    files = [*folder.glob("config.json"), *weights]
    return digest(*map(file_digest, files)) if weights else None


def file_digest(path: Path) -> str:
    return content_digest(local_file(path))


def check_encoder(store: Store, named: str | None) -> None:
    """Against the one that the recipe names, or else its own folder as that is now. Nothing is loaded."""
    stored = store.manifest.encoder
    name = named or stored.name
    weights = weights_digest(encoder_folder(Path(name), store.manifest.kind)) if Path(name).is_absolute() else None
    if weights != stored.weights if weights else name != stored.name:
        now = EncoderIdentity(name=name, weights=weights)
        raise stale(store.storage, "another encoder", f"\n  encoder: {stored} -> {now}")


def check_facts(store: Store, facts: Facts) -> None:
    """Against what its encoder said of itself, as far as both say something."""
    stored = store.manifest.encoder.facts
    shared = stored.keys() & facts.keys()
    refuse_changes(
        store.storage, "another encoder", *({key: side[key] for key in sorted(shared)} for side in (stored, facts))
    )


def record_name(dataset: BoundDataset) -> str:
    return f"videos/{digest(dataset.name)}{SUFFIX}"


def read_records(storage: Storage, dataset: BoundDataset) -> np.ndarray:
    """RECORD [episodes], by rising number."""
    file = storage.file(record_name(dataset))
    try:
        columns = file.read_with(
            lambda content: safetensors.numpy.load(content.read() or b""), safetensors.SafetensorError
        )
    except Missing:
        return np.zeros(0, RECORD)
    except DataFault as fault:
        raise damaged(file, fault) from None
    return np.rec.fromarrays([columns[name] for name in RECORD.names or ()], RECORD).view(np.ndarray)


def records_file(records: np.ndarray) -> bytes:
    return safetensors.numpy.save({name: records[name].copy() for name in RECORD.names or ()})


def records_of(dataset: BoundDataset, records: np.ndarray) -> np.ndarray:
    """RECORD [E], as the index counts episodes. One that has none has the number -1."""
    found, known = np.full(len(dataset.index.ids), -1, RECORD), np.isin(dataset.index.ids, records["number"])
    found[known] = records[records["number"].searchsorted(dataset.index.ids[known])]
    return found


def current_records(dataset: BoundDataset, episodes: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """RECORD [episodes]; `stored` is as `records_of` gives it.

    Only a file whose size or time has changed is opened. Videos that are gone are taken to be as they were if the
    table is, so that a run needs none.
    """
    index, identity, sampled, whole = dataset.index, cache(File.info), cache(_sampled), cache(_whole)

    def current(episode: int) -> tuple[int, ...]:
        number, footage, then = index.ids[episode], _footage(dataset, episode), stored[episode]
        rows = EpisodeRows(index.lengths.item(episode), dataset.schema.fps, index.first_rows.item(episode))
        places = [part for one in footage for part in ([number] if one.place is None else one.place)]
        place = key_of([np.asarray(part).item() for part in (rows.length, rows.first_row, *places)])
        table = key_of(int(index.checksums[episode]), index.texts_at(episode, 0))
        files = [one.file for one in footage]
        clocks = [one for one in footage if isinstance(one, Video) and one.timestamps]
        timed_by = [dataset.reader.table(episode)] if clocks else []
        stamp = key_of([(now := identity(file)) and now[:2] for file in files + timed_by if file])
        is_gone = not any(map(identity, files))
        is_known = then["number"] == number
        if is_known and (table == then["table"] if is_gone else stamp == then["stamp"]):
            return number, place, then["stamp"], then["content"], table
        if is_known and then["content"] == key_of([identity(file) and sampled(file) for file in files]):
            return number, place, stamp, then["content"], table  # all that a store of version 1 knows of them
        times = [one.timestamps(rows) for one in clocks if one.timestamps and index.is_readable[episode]]
        return number, place, stamp, key_of([identity(file) and whole(file) for file in files], *times), table

    # In groups, as a thread for each look at a local file would cost more than the look.
    groups = np.array_split(episodes, max(1, min(len(episodes), 8 * _READS_AT_ONCE)))
    found = map_ahead(lambda group: [current(episode) for episode in group.tolist()], groups, _READS_AT_ONCE)
    done = tracked(found, f"Looking at the videos of {dataset.name}", len(groups))
    return np.array([record for group in done for record in group], RECORD)


def check_labels(dataset: BoundDataset) -> None:
    """Refuse annotations from `cotrain precompute actions` that are of other videos than the dataset now has."""
    for folder in (
        item for item in dataset.entry.annotations if isinstance(item, str) and not item.endswith(".parquet")
    ):
        storage = storage_at(folder, dataset.entry.files.retry_seconds)
        if (manifest := read_manifest(storage, "actions")) is None:
            continue
        stored = records_of(dataset, read_records(storage, dataset))
        episodes = np.flatnonzero(dataset.index.lengths * dataset.index.is_readable)
        then, now = stored[episodes], current_records(dataset, episodes, stored)
        differing = episodes[(now["place"] != then["place"]) | (now["content"] != then["content"])].tolist()
        if others := [episode for episode in differing if not are_gone(dataset, episode)]:  # as beside stored latents
            named = listing(dataset.episode_labels(dataset.index.ids[others[:9]]), 8)
            raise Store(storage, manifest).lacking(f"the episode(s) {named} of {dataset.name} are new or have changed.")


def episode_keys(records: np.ndarray, facts: object) -> np.ndarray:
    """int64, like `records`: changes with anything that its windows' pictures do."""
    return records["place"] ^ records["content"] ^ key_of(facts)


def _footage(dataset: BoundDataset, episode: int) -> list[Footage]:
    number, found = int(dataset.index.ids[episode]), []
    for camera in filter(None, dataset.robot.cameras):
        try:
            found.append(dataset.reader.format.footage(number, camera))
        except DataFault:  # its windows meet it again
            continue
    return found


def _sampled(file: File) -> str:
    return _cached_digest("contents", file, content_digest)


def _whole(file: File) -> str:
    """An edit in place may touch any byte."""
    return _cached_digest("whole-contents", file, _digest_of_every_byte)


def _digest_of_every_byte(file: File) -> str:
    return file.read_with(lambda content: hashlib.file_digest(io.BufferedReader(content), "sha256").hexdigest())


def _cached_digest(kind: str, file: File, compute: Callable[[File], str]) -> str:
    """So that a dataset which was copied is read once."""
    return str(cached(kind, digest(str(file), file.info()), lambda: {"digest": np.array(compute(file))})["digest"])


def are_gone(dataset: BoundDataset, episode: int) -> bool:
    return not any(footage.file.info() for footage in _footage(dataset, episode))
