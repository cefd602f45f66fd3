"""Whether the encoder that made a store is still the one that is meant."""

from pathlib import Path

from cotrain.cache import digest
from cotrain.storage.folder import local_file
from cotrain.stores.contents import content_digest
from cotrain.stores.manifest import EncoderIdentity, Facts, Kind, refuse_changes, stale
from cotrain.stores.store import Store

SUBFOLDERS: dict[Kind, str] = {"text": "text_encoder", "latents": "vae"}  # in a pipeline of diffusers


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
