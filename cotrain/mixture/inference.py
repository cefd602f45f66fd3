"""Infer an embodiment from a dataset's schema, where the recipe names none."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from cotrain.cache import Arrays, cached, digest
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.base import Schema
from cotrain.formats.reader import Dataset
from cotrain.progress import tracked
from cotrain.recipe.embodiment import (
    PSEUDO_ACTION_COLUMNS,
    Embodiment,
    Normalization,
    Part,
    Piece,
)
from cotrain.steps.space import KINDS, Kind

# A column that holds the whole vector, and else the prefixes of columns that each hold a part.
_WHOLE = {"state": ("observation.state", "state", "observations.state"), "action": ("action", "actions")}
_PREFIXES = {
    "state": ("observation.state.", "state.", "observation.", "observations."),
    "action": ("action.", "actions."),
}
# Failing those, the columns whose names end so.
_USUAL = {
    "state": re.compile(
        r"(?!.*(action|command|target|next))(.*[./])?(states?|qpos|joints|joint_pos(itions?)?|proprio|agent_pos)"
    ),
    "action": re.compile(r"(?!.*(obs|last|prev))(.*[./])?(actions?|ctrl)"),
}
_BOOKKEEPING = re.compile(
    r"(.*[./_])?(index|id|time|timestamps?|rewards?|discount|dones?|success|first|last|terminal|terminated|truncated)"
)


def infer_embodiment(dataset: Dataset, max_widths: Mapping[Kind, int]) -> tuple[Embodiment, list[str]]:
    """The embodiment, and notes on what it leaves out."""
    schema = dataset.schema
    notes: list[str] = []
    parts = {}
    for kind in KINDS:
        pieces = _inferred_pieces(schema, kind, notes)
        if (width := sum(piece.width for piece in pieces.values())) > max_widths[kind]:
            moves = _moving_dimensions(dataset, sorted({piece.column for piece in pieces.values()}))
            still = [name for name, (column, start, stop) in pieces.items() if not moves[column][start:stop].any()]
            if 0 < len(still) < len(pieces):
                pieces = {name: piece for name, piece in pieces.items() if name not in still}
                notes.append(
                    f"The {kind} is {width} wide, over max_{kind}_dim, so the parts that never move are left out: "
                    f"{listing(still)}."
                )
        parts[kind] = tuple(
            Part(name=name) if name in schema.parts(kind) else Part(name=name, column=piece.column)
            for name, piece in pieces.items()
        )
    name, normalize = schema.robot_type or "inferred", Normalization(full_reach=True)
    return Embodiment(name=name, state=parts["state"], action=parts["action"], normalize=normalize), notes


def unused_columns(embodiment: Embodiment, schema: Schema) -> list[str]:
    """Those that an inferred embodiment leaves out, and that may be a robot's numbers."""
    used = {
        part.column or schema.parts(kind)[part.name].piece.column
        for kind in KINDS
        for part in getattr(embodiment, kind)
    }
    pictures = {*schema.cameras.values(), *schema.unusable_cameras}
    others = {*used, *pictures, *schema.texts.values(), *schema.named_only_columns, *PSEUDO_ACTION_COLUMNS.values()}
    return [name for name in schema.columns if name not in others and not _BOOKKEEPING.fullmatch(name)]


def refuse_unused_numbers(embodiment: Embodiment, dataset: Dataset) -> None:
    """A robot whose numbers have unknown names would be trained on as plain video."""
    if (
        embodiment.state
        or embodiment.action
        or not dataset.schema.columns.keys().isdisjoint(PSEUDO_ACTION_COLUMNS.values())
    ):
        return
    if unused := unused_columns(embodiment, dataset.schema):
        raise CotrainError(
            f"none of its columns is known as a state or an action: {listing(unused, 20)}.",
            "Name them in an `embodiment`, which `cotrain init` drafts. To use only its pictures, set "
            "`instance: cotrain`.",
            file=dataset.location,
        )


def _inferred_pieces(schema: Schema, kind: Kind, notes: list[str]) -> dict[str, Piece]:
    declared = {name: part.piece for name, part in schema.parts(kind).items()}
    present = {name: piece for name, piece in declared.items() if piece.column in schema.columns}
    if len(present) < len(declared):
        notes.append(
            f"{schema.parts_file} names {kind} parts that have no column: {listing(sorted(declared.keys() - present))}."
        )
    if present:
        return present
    pictures = {*schema.cameras.values(), *schema.unusable_cameras} - schema.named_only_cameras.keys()
    numeric = [name for name in schema.columns if name not in pictures and name not in schema.named_only_columns]
    whole = next((name for name in _WHOLE[kind] if name in schema.columns), None)
    families = (
        {name.removeprefix(prefix): name for name in numeric if name.startswith(prefix)} for prefix in _PREFIXES[kind]
    )
    columns = {kind: whole} if whole else next(filter(None, families), {})
    columns = columns or {name: name for name in numeric if _USUAL[kind].fullmatch(name)}
    if unused := [name for name in numeric if name.startswith(_PREFIXES[kind]) and name not in columns.values()]:
        notes.append(
            f"These columns are not used as {kind}: {listing(unused)}. List them in an embodiment recipe to use them."
        )
    if not columns and schema.columns:  # nobody expects numbers in a folder of videos
        notes.append(f"No {kind} column was found, so the {kind} is zero with a false mask.")
    return {name: Piece(column, 0, schema.columns[column].width) for name, column in columns.items()}


def _moving_dimensions(dataset: Dataset, columns: Sequence[str]) -> Arrays:
    """By column, bool [width]: whether a dimension ever takes two values."""
    reader = dataset.reader()

    def compute() -> Arrays:
        extremes = {name: np.full((2, dataset.schema.columns[name].width), np.nan) for name in columns}
        episodes = np.flatnonzero(reader.index.lengths)
        for _, numbers in tracked(reader.whole_episodes(episodes, columns), "Finding still parts", len(episodes)):
            for name, values in {} if isinstance(numbers, DataFault) else numbers.items():  # reported when indexing
                seen = np.concatenate([extremes[name], np.where(np.isfinite(values), values, np.nan)])
                extremes[name] = np.stack([np.fmin.reduce(seen), np.fmax.reduce(seen)])
        return {str(index): extremes[name][0] < extremes[name][1] for index, name in enumerate(columns)}

    stored = cached("moving", digest(reader.index.files_digest, columns), compute)
    return {name: stored[str(index)] for index, name in enumerate(columns)}
