"""The metadata.json that DreamZero's own server reads, and what that server would do differently from training."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cotrain.errors import CotrainError, listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.mixture import BoundMixture
from cotrain.mixture.statistics import statistics_groups
from cotrain.recipe.embodiment import Embodiment, Normalization, Part, Piece
from cotrain.recipe.loading import builtin_embodiments, load_embodiment
from cotrain.recipe.mixture import Mixture
from cotrain.recipe.sample_format import Video, Window
from cotrain.statistics.compute import measure
from cotrain.steps.base import Chain
from cotrain.steps.normalize import PartStatistics, Statistics, quantiles_in_effect
from cotrain.steps.relative import RelativeAction
from cotrain.steps.space import KINDS, ByPart, Kind
from cotrain.text.prompts import NEGATIVE_PROMPT, negative_prompt, template_of

log = logging.getLogger(__name__)

# The built-in embodiments of these ids spell out what the server does for the tag of the same name.
_IDS_WITH_A_PROMPT = (17, 22, 24, 26, 27, 32)
_IDS_IN_ITS_CONFIG = (17, 26, 32)

METADATA_FILE = "metadata.json"
_STATISTICS = ("max", "min", "mean", "std", "q01", "q99")

TagMetadata = dict[str, Any]


def warn_of_differences(dataset: BoundDataset, recipe: Mixture) -> None:
    if not dataset.robot.action:
        return  # nothing to serve
    ours = dataset.robot.embodiment
    theirs = load_embodiment(ours.name) if ours.name in builtin_embodiments() else None
    if theirs is None or theirs.id not in _IDS_WITH_A_PROMPT:
        differences = [f"has no prompt, layout or action space for the embodiment {ours.name!r}"]
    else:
        differences = [*_prompt(ours, theirs, recipe), *_layout(dataset, theirs, recipe)]
        differences += _action_space(dataset, theirs, recipe)
    if recipe.transforms:
        differences.append(f"cannot apply {listing(entry.transform for entry in recipe.transforms)}")
    if differences := [*differences, *_foreign_steps(dataset)]:
        log.warning(
            "%s: DreamZero's own server %s. Serve it with DreamZeroPolicy, or through its Processor.",
            *(dataset.name, "; it ".join(differences)),
        )


def _prompt(ours: Embodiment, theirs: Embodiment, recipe: Mixture) -> Iterator[str]:
    if template_of(ours).split() != template_of(theirs).split():
        yield f"would use another prompt ({template_of(theirs)[:60]}...)"
    elif recipe.formalize_language or recipe.always_use_default_instruction:
        yield "would use another prompt (the instruction as it is given)"
    if negative_prompt(recipe.text) != NEGATIVE_PROMPT:
        yield "would use another negative prompt"


def _layout(dataset: BoundDataset, theirs: Embodiment, recipe: Mixture) -> Iterator[str]:
    ours, names = dataset.robot.embodiment, [view.name for view in theirs.listed_views]
    shown = [view.name for view, camera in zip(ours.listed_views, dataset.robot.cameras, strict=True) if camera]
    if ours.slots != theirs.slots or (names and shown != names):
        yield f"would use another layout ({theirs.layout}, of {listing(names or ['one view'])})"
    elif any(view.flip or view.rotate or view.resize != "stretch" for view in ours.listed_views):
        yield "would use another layout (each view stretched, and neither flipped nor turned)"
    if dataset.entry.video:
        yield "would use another layout (one canvas for all robots)"
    if recipe.video.crop != Video().crop:
        yield f"would use another layout (each view cropped to {Video().crop})"


def _action_space(dataset: BoundDataset, theirs: Embodiment, recipe: Mixture) -> Iterator[str]:
    if theirs.id not in _IDS_IN_ITS_CONFIG:
        yield f"needs transforms for {theirs.name!r} in conf.yaml, which ships none"
        return
    space, shipped = dataset.chain.output, []
    for kind in KINDS:
        if list(space[kind]) != (names := [part.name for part in getattr(theirs, kind)]):
            shipped.append(f"the {kind} is {listing(names)}")
    relative = [name for step in theirs.steps for name in step.model_dump()["parts"]]
    if {name for name, part in space.action.items() if any(one.relative for one in part.dimensions)} != set(relative):
        shipped.append(f"the relative parts are {listing(relative)}")
    if dataset.robot.embodiment.normalize.model_dump() != Normalization().model_dump():
        shipped.append(f"every part is normalised by {Normalization().default}")
    if recipe.state_space or recipe.action_space:
        shipped.append("parts follow one another")
    if recipe.statistics.per_horizon:
        shipped.append("all steps of a block share their statistics")
    if recipe.window.block_steps != Window().block_steps:
        shipped.append(f"a block has {Window().block_steps} actions")
    if shipped:
        yield f"would use another action space (in its shipped conf.yaml, {', and '.join(shipped)})"


def _foreign_steps(dataset: BoundDataset) -> Iterator[str]:
    """It knows whole parts that are relative to the state of the same name, and no other step."""
    entries = zip(dataset.robot.embodiment.steps, dataset.chain.steps, strict=True)
    foreign = [
        entry.step
        for entry, step in entries
        if not isinstance(step, RelativeAction) or step.dims or step.reference or step.frame or step.to != "block"
    ]
    if any(part.rotation and part.dimensions[0].relative for part in dataset.chain.output.action.values()):
        foreign.append("relative rotations")
    if foreign:
        yield f"cannot undo {listing(foreign)}"


def metadata_by_group(mixture: BoundMixture) -> list[tuple[list[BoundDataset], TagMetadata]]:
    """An entry for each group of datasets that share statistics. Warns of what that server would do otherwise."""
    groups = statistics_groups(mixture.datasets, mixture.recipe)
    for group in groups:
        warn_of_differences(group[0], mixture.recipe)
    return [(group, _metadata(mixture, group)) for group in groups]


def common_metadata(entries: list[tuple[list[BoundDataset], TagMetadata]]) -> dict[str, TagMetadata]:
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
    embodiment = Embodiment(state=state, action=action)
    chain = Chain.bind(embodiment)
    widths = {name: column.width for name, column in group[0].schema.columns.items() if name in used}
    tables = [
        replace(
            dataset.statistics_input(),
            robot=dataset.robot.with_changes(embodiment=embodiment, **pieces, column_widths=widths),
            chain=chain,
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
