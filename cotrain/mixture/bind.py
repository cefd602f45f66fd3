"""Find an embodiment's views, parts and instructions in a dataset's schema."""

import re
from collections.abc import Sequence
from itertools import product
from typing import get_args

from cotrain.errors import CotrainError, listing, nearest
from cotrain.formats.base import Schema
from cotrain.recipe.embodiment import (
    PSEUDO_ACTION_COLUMNS,
    ColumnSlice,
    Embodiment,
    FoundViews,
    Lookup,
    Part,
    Piece,
    Robot,
    Rotation,
    View,
)
from cotrain.steps.base import make_step
from cotrain.steps.relative import RelativeAction
from cotrain.steps.rotations import rotation_width
from cotrain.steps.space import KINDS, Kind
from cotrain.text.instructions import is_label
from cotrain.text.prompts import template_of

_CHANGE_WORDS = re.compile(r"(?<![a-z])(vel|veloc\w*|deltas?|speed|twist)(?![a-z])", re.IGNORECASE)
# Sources of instructions, from the likeliest. Numbered copies of the first match are drawn among.
_INSTRUCTION_NAMES = (
    r"(.*\.)?(language_)?instruction",
    r".*(task_description|action_text)",
    r"(.*\.)?tasks?",
    r".*(coarse_action|description|caption|prompt)",
    r"task_index",
    r"(.*\.)?(language|text|fine_action)",
    r"episode_tasks",
)

_MATRICES = ("matrix", "position")  # the kinds of pose that are stored 4×4

_NO_COLUMN = "(the action before)"


def bind(
    embodiment: Embodiment, schema: Schema, steps_per_second: float, *, tiled: bool = False
) -> tuple[Robot, list[str]]:
    """The robot as this dataset holds it, and notes on what was left out or assumed."""
    notes: list[str] = []
    if early := [part.name for part in embodiment.state if part.ahead]:
        raise CotrainError(
            f"the state's {listing(early)} has `ahead`, which no robot could observe.", "Give it to the action alone."
        )
    if tiled:
        embodiment = _cut_from_canvas(embodiment, schema)
    if isinstance(embodiment.views, FoundViews):
        embodiment = embodiment.with_changes(views=found_views(embodiment.views, len(embodiment.slots), schema, notes))
    canvas = schema.cameras[schema.colour_cameras[0]] if tiled else None
    cameras = tuple(canvas or _camera(view, schema) for view in embodiment.listed_views)
    views = tuple(_upright(view, key, schema) for view, key in zip(embodiment.listed_views, cameras, strict=True))
    embodiment = embodiment.with_changes(views=views)
    absent = [view.name for view, camera in zip(embodiment.listed_views, cameras, strict=True) if camera is None]
    if len(absent) == len(cameras):
        raise CotrainError(
            "none of its views is in the dataset.", f"Use some of these cameras: {listing(schema.cameras)}."
        )
    notes += [
        f"The optional view {name!r} is not in the dataset; it is black, with view_mask false." for name in absent
    ]

    if has_own_units(embodiment, schema):
        embodiment = _with_a_state(embodiment, schema)
    elif embodiment.instance in PSEUDO_ACTION_COLUMNS:
        embodiment = _without_absent_motion(embodiment, schema)
    pieces = {
        kind: {part.name: _pieces(part, kind, schema, notes) for part in getattr(embodiment, kind)} for kind in KINDS
    }
    described = {
        kind: tuple(_described(part, kind, pieces[kind][part.name], schema) for part in getattr(embodiment, kind))
        for kind in KINDS
    }
    bottom_rows: list[Piece] = []
    for kind in KINDS:
        whole, pieces[kind] = pieces[kind], {}
        split = [one for part in described[kind] for one in _split_pose(part, whole[part.name])]
        described[kind], pieces[kind] = tuple(part for part, _ in split), {part.name: own for part, own in split}
        if len(pieces[kind]) < len(split):
            raise CotrainError(f"a pose makes a {kind} part that is there already.", "Rename one.")
        matrices = [part.name for part in getattr(embodiment, kind) if part.pose in _MATRICES]
        bottom_rows += [one for name in matrices for one in _cut(whole[name], range(12, 16)) if one.width == 4]
    used = {piece.column for parts in pieces.values() for found in parts.values() for piece in found}
    used.update(name for parts in described.values() for part in parts for name in part.valid)
    if not (instructions := _instructions(_lookups(embodiment, schema), schema)):
        notes.append(
            "No instructions were found, so every sample has the default one. "
            f"Sources that `instructions` can name: {listing(schema.texts)}."
        )
    prompt = template_of(embodiment, absent).replace("{fps}", f"{steps_per_second:g}")
    robot = Robot(
        embodiment=embodiment.with_changes(prompt=prompt, **described),
        cameras=cameras,
        instructions=instructions,
        state=pieces["state"],
        action=pieces["action"],
        column_widths={name: column.width for name, column in schema.columns.items() if name in used},
        steps_per_second=steps_per_second,
        bgr_cameras=tuple(camera for camera in cameras if camera and camera in schema.bgr_cameras),
        bottom_rows=tuple(dict.fromkeys(bottom_rows)),
    )
    return robot, list(dict.fromkeys(notes))


def found_views(wanted: FoundViews, slots: int, schema: Schema, notes: list[str]) -> tuple[View, ...]:
    names = sorted(schema.colour_cameras, key=lambda name: any(word in name.lower() for word in wanted.last))
    kept = names[: min(wanted.first, slots)]
    notes += [f"The camera {key} is left out: {why}." for key, why in schema.left_out_cameras.items()]
    if len(kept) < len(names):
        notes.append(f"Only {len(kept)} camera(s) are kept; left out: {listing(names[len(kept) :])}.")
    return tuple(View(name=name) for name in kept)


def found_instructions(schema: Schema) -> list[str]:
    """The names of the likeliest sources of instructions; none if the dataset has no text."""
    names = [name for name in schema.texts if not is_label(name) and name not in schema.named_only_texts]
    for pattern in _INSTRUCTION_NAMES:
        if first := next((name for name in names if re.fullmatch(pattern, name)), None):
            return [name for name in names if re.fullmatch(rf"{re.escape(first)}(_\d+)?", name)]
    return []


def holds_changes(name: str, pieces: tuple[Piece, ...], schema: Schema) -> bool:
    """Whether the declared parts or the names say that these action dimensions are deltas or velocities."""
    words = [name]
    for column, start, stop in pieces:
        words += [column, *(schema.columns[column].dimension_names or ())[start:stop]]
        for declared, part in schema.action_parts.items():
            if part.piece.column == column and part.piece.start < stop and start < part.piece.stop:
                words.append(declared if part.absolute else "delta")
    return any(map(_CHANGE_WORDS.search, words))


def _camera(view: View, schema: Schema) -> str | None:
    names = (view.name, *view.aliases)
    for name in names:
        if name in schema.cameras or name in schema.cameras.values():
            return schema.cameras.get(name, name)
        if len(keys := [key for key in schema.cameras.values() if key.endswith((f".{name}", f"/{name}"))]) == 1:
            return keys[0]
    if view.optional:
        return None
    causes = [f"{key}: {why}" for key, why in schema.unusable_cameras.items() if key.endswith(names)]
    raise CotrainError(
        f"the dataset has no usable camera {' or '.join(map(repr, names))}"
        f"{f' ({listing(causes)})' if causes else ''}. "
        f"Its cameras: {listing(schema.cameras.values())}.",
        "Name one of those, or mark the view `optional: true`.",
    )


def _cut_from_canvas(embodiment: Embodiment, schema: Schema) -> Embodiment:
    """Each view is its own slot of the one video, where it is upright and fitted already."""
    if not embodiment.listed_views or len(schema.colour_cameras) != 1:
        raise CotrainError(
            f"`tiled` needs one video, and an embodiment with `views`. It has: {listing(schema.colour_cameras)}.",
            "List the `views` that the canvas holds, or remove `tiled`.",
        )
    placed = zip(embodiment.listed_views, embodiment.slots, strict=False)
    views = (view.with_changes(region=slot, resize="stretch", flip=None, rotate=0) for view, slot in placed)
    return embodiment.with_changes(views=tuple(views))


def _upright(view: View, camera: str | None, schema: Schema) -> View:
    """The flip belongs to the view, so that serving makes it too. A view that says how to turn is left alone."""
    if camera in schema.bottom_up_cameras and not (view.flip or view.rotate):
        return view.with_changes(flip="vertical")
    return view


def _lookups(embodiment: Embodiment, schema: Schema) -> tuple[Lookup, ...]:
    """Clips with pseudo-actions have captions of their own, and not the columns of the robot's recordings."""
    names = {name for lookup in embodiment.instructions for name in (lookup.name, *lookup.aliases)}
    is_absent = names.isdisjoint([*schema.texts, *schema.texts.values()])
    return () if is_absent and embodiment.instance in PSEUDO_ACTION_COLUMNS else embodiment.instructions


def _instructions(wanted: tuple[Lookup, ...], schema: Schema) -> tuple[str, ...]:
    known = {**{source: source for source in schema.texts.values()}, **schema.texts}
    sources = [] if wanted else [known[name] for name in found_instructions(schema)]
    for lookup in wanted:
        names = (lookup.name, *lookup.aliases)
        sources += [known[name] for name in names if name in known][:1]
        if not lookup.optional and not known.keys() & names:
            raise CotrainError(
                f"the dataset has no instructions {lookup.name!r}.", f"Name one of: {listing(schema.texts)}."
            )
    return tuple(dict.fromkeys(sources))


def has_own_units(embodiment: Embodiment, schema: Schema) -> bool:
    """Whether these are DREAM samples whose action is the embodiment's own, and not normalised already."""
    return (
        embodiment.instance == "dream"
        and bool(embodiment.action)
        and PSEUDO_ACTION_COLUMNS["dream"] not in schema.columns
    )


def lacks_state(embodiment: Embodiment) -> bool:
    """Whether its state is only what `_with_a_state` has put in its place."""
    return any(part.column == _NO_COLUMN for part in embodiment.state)


def _with_a_state(embodiment: Embodiment, schema: Schema) -> Embodiment:
    """Generated video has no state for the steps to refer to, so the action of the step before stands for it."""
    if any(_find(part, "state", schema) for part in embodiment.state):
        return embodiment
    steps = [make_step(entry.step, entry.model_extra or {}) for entry in embodiment.steps]
    sources = {part.name: part for part in embodiment.action}
    for step in (step for step in steps if isinstance(step, RelativeAction)):
        sources |= {state: sources[action] for action, state in step.reference.items() if action in sources}
    state = []
    for part in (part for part in embodiment.state if part.name in sources):
        pieces = _pieces(sources[part.name], "action", schema, [])
        slices = tuple(ColumnSlice(column=column, slice=(start, stop)) for column, start, stop in pieces)
        source = sources[part.name]
        state.append(
            source.with_changes(
                name=part.name, column=_NO_COLUMN, slice=None, aliases=(slices,), ahead=source.ahead - 1
            )
        )
    modes = {name: mode for name, mode in embodiment.normalize.state.items() if name in sources}
    return embodiment.with_changes(state=tuple(state), normalize=embodiment.normalize.with_changes(state=modes))


def _without_absent_motion(embodiment: Embodiment, schema: Schema) -> Embodiment:
    """LAPA and DREAM samples replace state and action, so their datasets often have neither."""
    absent = [kind for kind in KINDS if not any(_find(part, kind, schema) for part in getattr(embodiment, kind))]
    if not absent:
        return embodiment
    defaults = {key: Embodiment.model_fields[key].default for key in ("steps", "normalize", *absent)}
    return embodiment.with_changes(**defaults)


def _find(part: Part, kind: Kind, schema: Schema) -> tuple[tuple[Piece, ...], bool] | None:
    """The part's pieces, and whether they were recognised by their column's width alone."""
    first = part.name if part.column is None else ColumnSlice(column=part.column, slice=part.slice)
    sides: list[Kind] = ["state", kind] if part.ahead > 0 else [kind]
    for side, candidate in product(sides, (first, *part.aliases)):
        sources = candidate if isinstance(candidate, tuple) else (candidate,)
        pieces = tuple(piece for source in sources if (piece := _piece(source, side, schema)))
        if pieces and len(pieces) == len(sources):
            return pieces, any(isinstance(source, ColumnSlice) and source.column_width for source in sources)
    return None


def _piece(source: str | ColumnSlice, kind: Kind, schema: Schema) -> Piece | None:
    if isinstance(source, str):
        if source in schema.parts(kind):
            return schema.parts(kind)[source].piece
        prefixes = (
            ("observation.state.", "state.", "observation.", "") if kind == "state" else ("action.", "actions.", "")
        )
        name = next((prefix + source for prefix in prefixes if prefix + source in schema.columns), None)
        return Piece(name, 0, schema.columns[name].width) if name else None
    column = schema.columns.get(source.column)
    if column is None or (source.column_width and (source.column_width != column.width or schema.parts(kind))):
        return None
    return Piece(source.column, *(source.slice or (0, column.width)))


def _pieces(part: Part, kind: Kind, schema: Schema, notes: list[str]) -> tuple[Piece, ...]:
    columns = listing(f"{name} [{column.width}]" for name, column in schema.columns.items())
    if (found := _find(part, kind, schema)) is None:
        sought = (
            f"column {part.column!r} for the {kind} part {part.name!r}" if part.column else f"{kind} part {part.name!r}"
        )
        raise CotrainError(
            f"the dataset has no {sought}. Its {schema.parts_file} names: {listing(schema.parts(kind))}. Its "
            f"columns: {columns}.",
            "Name one of those, or give the part a `column` and a `slice`.",
        )
    pieces, is_assumed = found
    for column, start, stop in pieces:
        if column not in schema.columns or not start < stop <= schema.columns[column].width:
            raise CotrainError(
                f"the {kind} part {part.name!r} is {column}[{start}:{stop}], which the dataset lacks. Its "
                f"columns: {columns}.",
                f"Fix the slice, in the recipe or in its {schema.parts_file}.",
            )
    if is_assumed:
        notes.append(
            f"There is no {schema.parts_file}, so the parts are taken from the slices that this embodiment usually has."
        )
    return pieces


def _described(part: Part, kind: Kind, pieces: tuple[Piece, ...], schema: Schema) -> Part:
    width = sum(piece.width for piece in pieces)
    if part.width not in (None, width):
        found = listing(f"{column}[{start}:{stop}]" for column, start, stop in pieces)
        raise CotrainError(
            f"the {kind} part {part.name!r} should be {part.width} wide, but {found} is {width}.",
            "Use another embodiment, or write one with `cotrain init`.",
        )
    declared = next((named.rotation for named in schema.parts(kind).values() if (named.piece,) == pieces), None)
    if declared not in get_args(Rotation) or rotation_width(declared or "") != width:
        declared = None
    absolute = part.absolute
    if absolute is None:
        absolute = kind == "state" or part.ahead > 0 or not holds_changes(part.name, pieces, schema)
    if unknown := [name for name in part.valid if name not in schema.columns]:
        advice = f"Did you mean {nearest(unknown[0], schema.columns)!r}?"
        raise CotrainError(f"`valid` of the part {part.name!r} names {listing(unknown)}, which it lacks.", advice)
    sparse = (
        part.sparse or part.ahead > 0 or bool(part.valid) or any(schema.columns[one.column].is_sparse for one in pieces)
    )
    return part.with_changes(
        width=width, rotation=part.rotation or (None if part.pose else declared), absolute=absolute, sparse=sparse
    )


def _split_pose(part: Part, pieces: tuple[Piece, ...]) -> list[tuple[Part, tuple[Piece, ...]]]:
    """A pose as its position and its rotation; any other part as it is."""
    if part.pose is None:
        return [(part, pieces)]
    width = 16 if part.pose in _MATRICES else 3 + rotation_width(part.pose)
    if part.width != width:
        cause = f"the part {part.name!r} is {part.width} wide, and `pose: {part.pose}` takes {width}."
        raise CotrainError(cause, "Fix its `slice`, or join columns with a list under `aliases`.")
    position: Sequence[int] = (3, 7, 11) if part.pose in _MATRICES else range(3)
    rotation: Sequence[int] = (0, 1, 2, 4, 5, 6, 8, 9, 10) if part.pose in _MATRICES else range(3, width)
    members = [("position", None, position), ("rotation", part.pose, rotation)][: 1 if part.pose == "position" else 2]
    return [
        (
            part.with_changes(name=f"{part.name}_{name}", pose=None, rotation=spelling, width=len(dims)),
            _cut(pieces, dims),
        )
        for name, spelling, dims in members
    ]


def _cut(pieces: tuple[Piece, ...], dims: Sequence[int]) -> tuple[Piece, ...]:
    """Some dimensions of the pieces side by side."""
    numbers = [(column, at) for column, start, stop in pieces for at in range(start, stop)]
    cut: list[Piece] = []
    for column, at in (numbers[dim] for dim in dims):
        follows = cut and (cut[-1].column, cut[-1].stop) == (column, at)
        cut.append(Piece(column, cut.pop().start if follows else at, at + 1))
    return tuple(cut)
