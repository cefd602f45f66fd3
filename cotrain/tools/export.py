"""`cotrain export`: each dataset's processor, and the metadata.json that DreamZero's server reads."""

import json
import logging
from pathlib import Path

from cotrain.artifacts.state import PROCESSOR_FILE
from cotrain.errors import CotrainError, listing
from cotrain.integrations.dreamzero.metadata import METADATA_FILE, common_metadata, has_parts, metadata_by_group
from cotrain.mixture.mixture import BoundMixture
from cotrain.output import write_text
from cotrain.serving.processor import Processor
from cotrain.storage.local import local_file
from cotrain.storage.text_files import read_json
from cotrain.text.tokenizer import FILE_NAME, load_tokenizer

log = logging.getLogger(__name__)


def export_paths(mixture: BoundMixture, folder: Path) -> list[Path]:
    """The files that `export` may replace."""
    own = (PROCESSOR_FILE, FILE_NAME, METADATA_FILE)
    return [*(folder / dataset.name / name for dataset in mixture.datasets for name in own), folder / METADATA_FILE]


def export(mixture: BoundMixture, folder: Path) -> list[Path]:
    """A folder for each dataset, and one metadata.json for the embodiments that have one set of statistics."""
    tokenizer = load_tokenizer(mixture.recipe.tokenizer)
    entries = metadata_by_group(mixture)
    _refuse_to_drop_others(folder / METADATA_FILE, {entry["embodiment_tag"] for _, entry in entries})
    common = common_metadata(entries)
    for group, entry in entries:
        tag = entry["embodiment_tag"]
        for dataset in group:
            Processor(mixture.saved_processor(mixture.index_of(dataset.name)), tokenizer).save(folder / dataset.name)
            write_text(folder / dataset.name / METADATA_FILE, json.dumps({tag: entry}, indent=2))
        if tag not in common and has_parts(entry):
            own = folder / group[0].name / METADATA_FILE
            log.warning("%r has several sets of statistics or cameras, so for %s use %s.", tag, group[0].name, own)
    written = [folder / dataset.name for dataset in mixture.datasets]
    if common or (folder / METADATA_FILE).exists():  # or an earlier export's numbers would pass for these
        write_text(folder / METADATA_FILE, json.dumps(common, indent=2))
        written.append(folder / METADATA_FILE)
    return written


def _refuse_to_drop_others(path: Path, tags: set[str]) -> None:
    if path.exists() and (others := read_json(local_file(path)).keys() - tags):
        raise CotrainError(
            f"holds {listing(sorted(others))}, which this export would drop.",
            "Move the file, or choose another --output.",
            file=path,
        )
