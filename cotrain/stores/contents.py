"""Tell large files apart without reading all of them, and so an encoder from the one that made a store."""

import io
from pathlib import Path

import numpy as np

from cotrain.cache import digest
from cotrain.spacing import evenly
from cotrain.storage.file import File
from cotrain.storage.folder import local_file
from cotrain.stores.manifest import EncoderIdentity, Facts, Kind, refuse_changes, stale
from cotrain.stores.store import Store

_PIECES, _PIECE_BYTES = 16, 1 << 16
SUBFOLDERS: dict[Kind, str] = {"text": "text_encoder", "latents": "vae"}  # in a pipeline of diffusers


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


def encoder_folder(folder: Path, kind: Kind) -> Path:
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
