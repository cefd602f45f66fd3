"""The metadata.json that DreamZero's own server reads."""

from dataclasses import replace
from typing import Any

from cotrain.errors import CotrainError, listing
from cotrain.integrations.dreamzero.own_server import warn_of_differences
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.mixture import BoundMixture
from cotrain.mixture.pooling import statistics_groups
from cotrain.recipe.embodiment import Embodiment, Part
from cotrain.recipe.pieces import Piece
from cotrain.statistics.measuring import measure
from cotrain.steps.chain import Chain
from cotrain.steps.normalizer import PartStatistics, Statistics, quantiles_in_effect
from cotrain.steps.space import KINDS, ByPart, Kind

METADATA_FILE = "metadata.json"
_STATISTICS = ("max", "min", "mean", "std", "q01", "q99")

Entry = dict[str, Any]


def metadata_by_group(mixture: BoundMixture) -> list[tuple[list[BoundDataset], Entry]]:
    """An entry for each group of datasets that share statistics. Warns of what that server would do otherwise."""
    groups = statistics_groups(mixture.datasets, mixture.recipe)
    for group in groups:
        warn_of_differences(group[0], mixture.recipe)
    return [(group, _metadata(mixture, group)) for group in groups]


def common_metadata(entries: list[tuple[list[BoundDataset], Entry]]) -> dict[str, Entry]:
    """By tag, for the embodiments that have one set of statistics."""
    return {
        entry["embodiment_tag"]: entry
        for _, entry in entries
        if all(
            other == entry
            for _, other in entries
            if other["embodiment_tag"] == entry["embodiment_tag"] and has_parts(other)
        )
    }


def has_parts(entry: dict[str, Any]) -> bool:
    return any(entry["statistics"].values())


def _metadata(mixture: BoundMixture, group: list[BoundDataset]) -> dict[str, Any]:
    dataset = group[0]
    embodiment, space, schema = dataset.robot.embodiment, dataset.chain.output, dataset.schema
    trained, others = mixture.statistics[mixture.index_of(dataset.name)], _untrained_statistics(mixture, group)
    statistics: dict[str, Any] = {}
    modalities: dict[str, Any] = {"video": {}}
    for view, camera in zip(embodiment.listed_views, dataset.robot.cameras, strict=True):
        if size := dataset.frame_formats.get(camera or ""):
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
    part = {**part, **quantiles_in_effect(part)}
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
