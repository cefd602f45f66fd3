"""`cotrain export`: each dataset's processor, and the metadata.json that DreamZero's server reads."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from cotrain.artifacts.processor import PROCESSOR_FILE
from cotrain.errors import CotrainError, listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.mixture import BoundMixture
from cotrain.mixture.pooling import statistics_groups
from cotrain.output import write_text
from cotrain.recipe.embodiment import Embodiment, Part
from cotrain.recipe.pieces import Piece
from cotrain.serving.processor import Processor
from cotrain.statistics.measuring import measure
from cotrain.steps.chain import Chain
from cotrain.steps.normalizer import PartStatistics, Statistics
from cotrain.steps.relative import RelativeAction
from cotrain.steps.space import KINDS, ByPart, Kind
from cotrain.storage.folder import local_file
from cotrain.storage.json_files import read_json
from cotrain.text.tokenizer import FILE_NAME, load_tokenizer

log = logging.getLogger(__name__)

METADATA_FILE = "metadata.json"
_STATISTICS = ("max", "min", "mean", "std", "q01", "q99")


def export_paths(mixture: BoundMixture, folder: Path) -> list[Path]:
    """The files that `export` may replace."""
    own = (PROCESSOR_FILE, FILE_NAME, METADATA_FILE)
    return [*(folder / dataset.name / name for dataset in mixture.datasets for name in own), folder / METADATA_FILE]


def export(mixture: BoundMixture, folder: Path) -> list[Path]:
    """A folder for each dataset, and one metadata.json for the embodiments that have one set of statistics."""
    tokenizer = load_tokenizer(mixture.recipe.tokenizer)
    entries = [(group, _metadata(mixture, group)) for group in statistics_groups(mixture.datasets, mixture.recipe)]
    _refuse_to_drop_others(folder / METADATA_FILE, {entry["embodiment_tag"] for _, entry in entries})
    common: dict[str, Any] = {}
    for group, entry in entries:
        tag = entry["embodiment_tag"]
        for dataset in group:
            Processor(mixture.saved_processor(mixture.index_of(dataset.name)), tokenizer).save(folder / dataset.name)
            write_text(folder / dataset.name / METADATA_FILE, json.dumps({tag: entry}, indent=2))
        alike = [other for _, other in entries if other["embodiment_tag"] == tag and _has_parts(other)]
        if all(other == entry for other in alike):
            common[tag] = entry
        elif _has_parts(entry):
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


def _has_parts(entry: dict[str, Any]) -> bool:
    return any(entry["statistics"].values())


def _metadata(mixture: BoundMixture, group: list[BoundDataset]) -> dict[str, Any]:
    dataset = group[0]
    embodiment, space, schema = dataset.robot.embodiment, dataset.chain.output, dataset.schema
    _warn_if_not_servable(dataset)
    trained, others = mixture.statistics[mixture.index_of(dataset.name)], _untrained_statistics(mixture, group)
    statistics: dict[str, Any] = {}
    modalities: dict[str, Any] = {"video": {}}
    for view, camera in zip(embodiment.listed_views, dataset.robot.cameras, strict=True):
        if size := dataset.frame_sizes.get(camera or ""):
            modalities["video"][view.name] = {"resolution": [size.width, size.height], "channels": 3, "fps": schema.fps}
    for kind in KINDS:
        parts = {**others[kind], **{name: trained[kind][name] for name in space[kind] if name in trained[kind]}}
        statistics[kind] = {
            name: _numbers(part, f"{dataset.name}, {kind} part {name!r}") for name, part in parts.items()
        }
        modalities[kind] = {}
        for name, part in parts.items():
            described = space[kind].get(name) or schema.parts(kind)[name]
            modalities[kind][name] = {
                "absolute": described.absolute,
                "rotation_type": described.rotation,
                "shape": [part["max"].shape[-1]],
                "continuous": True,
            }
    return {"statistics": statistics, "modalities": modalities, "embodiment_tag": embodiment.name}


def _numbers(part: PartStatistics, where: str) -> dict[str, Any]:
    if missing := [key for key in _STATISTICS if key not in part]:
        raise CotrainError(
            f"{where}: the pinned statistics lack {listing(missing)}, which metadata.json needs.", "Add them."
        )
    return {key: part[key].tolist() for key in _STATISTICS}


def _untrained_statistics(mixture: BoundMixture, group: list[BoundDataset]) -> Statistics:
    """Of the parts that the dataset declares and the embodiment does not use, as the server expects them all."""
    alike = [
        dataset for dataset in group if all(_untrained(dataset, kind) == _untrained(group[0], kind) for kind in KINDS)
    ]
    pieces = {kind: _untrained(group[0], kind) for kind in KINDS}
    used = {piece.column for parts in pieces.values() for (piece,) in parts.values()}
    state, action = (
        tuple(Part(name=name, width=piece.width) for name, (piece,) in pieces[kind].items()) for kind in KINDS
    )
    chain = Chain.bind(Embodiment(state=state, action=action))
    widths = {name: column.width for name, column in group[0].schema.columns.items() if name in used}
    tables = [
        replace(
            dataset.statistics_input(), robot=dataset.robot.with_changes(**pieces, column_widths=widths), chain=chain
        )
        for dataset in alike
    ]
    tables = [one for one in tables if len(one.episodes)]
    return measure(tables, mixture.recipe.statistics)[0] if used and tables else ByPart({}, {})


def _untrained(dataset: BoundDataset, kind: Kind) -> dict[str, tuple[Piece]]:
    schema = dataset.schema
    return {
        name: (part.piece,)
        for name, part in schema.parts(kind).items()
        if name not in dataset.chain.output[kind]
        and part.piece.column in schema.columns
        and part.piece.stop <= schema.columns[part.piece.column].width
    }


def _warn_if_not_servable(dataset: BoundDataset) -> None:
    """DreamZero's server knows whole parts that are relative to the state of the same name, and no other step."""
    entries = zip(dataset.robot.embodiment.steps, dataset.chain.steps, strict=True)
    foreign = [
        entry.step for entry, step in entries if not isinstance(step, RelativeAction) or step.dims or step.reference
    ]
    foreign += [
        "relative rotations"
        for part in dataset.chain.output.action.values()
        if part.rotation and part.dimensions[0].relative
    ]
    if foreign:
        log.warning(
            "%s: DreamZero's server cannot undo %s. Serve it through its Processor.", dataset.name, listing(foreign)
        )
