"""Word the guesses as a short, commented recipe."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex
import yaml

from cotrain.formats.base import NeedsOptions, Schema
from cotrain.formats.detect import open_dataset
from cotrain.formats.reader import Dataset
from cotrain.mixture.bind import bind, found_instructions
from cotrain.mixture.inference import infer_embodiment, unused_columns
from cotrain.recipe.embodiment import Embodiment, Part, Robot
from cotrain.recipe.mixture import DatasetEntry
from cotrain.recipe.sample_format import SampleFormat
from cotrain.steps.space import KINDS, Kind
from cotrain.tools.init.guess import camera_role, fitting_builtins, split_by_names, tracking_parts

_STAYS_ABSOLUTE = (
    "To make one relative, slice off any gripper or hand, mark any angles with `rotation`, and list it under a "
    "relative_action step."
)


@dataclass(frozen=True)
class RecipeDraft:
    text: str
    fitting_builtins: list[str]
    overrides: list[str]  # key=value settings without which the recipe would not fit


def draft_embodiment(path: str, entry: DatasetEntry | None = None) -> RecipeDraft:
    """Of `entry`, only the revision, stream, format, fps and options count."""
    entry = entry or DatasetEntry(path=".")
    dataset, options = _opened(path, entry)
    defaults = SampleFormat()
    schema = dataset.schema
    widths: dict[Kind, int] = {"state": defaults.max_state_dim, "action": defaults.max_action_dim}
    inferred, notes = infer_embodiment(dataset, widths)
    parts = {kind: _split(getattr(inferred, kind), schema) for kind in KINDS}
    robot, more_notes = bind(Embodiment(state=parts["state"], action=parts["action"]), schema, schema.fps)
    builtins = list(fitting_builtins(schema))

    lines = _comment("An embodiment recipe for cotrain. It works as it is; check what is marked as a guess.")
    if builtins:
        lines += _comment(
            f"A built-in fits this dataset too: {', '.join(builtins)}. "
            "DreamZero's checkpoints expect a built-in's id and prompt."
        )
    lines += [line for note in (*notes, *more_notes) for line in _comment(note)]
    if unused := unused_columns(inferred, schema):
        widths_of = ", ".join(f"{name} [{schema.columns[name].width}]" for name in unused)
        lines += _comment(f"Columns that are left out, and may belong under `state` or `action`: {widths_of}.")
    if options:
        lines += _comment(f"guess: in a recipe, give the dataset `options: {_flow(options)}`.")
    name = schema.robot_type or Path(dataset.location).name
    name = name.encode(errors="replace").decode()  # a folder's name may not be valid text
    lines += [
        "version: 1",
        f"name: {_flow(name)}  # datasets of one name share an id and statistics",
        "",
        *_view_lines(robot),
        "",
    ]
    if instructions := found_instructions(schema):
        others = [name for name in schema.texts if name not in instructions]
        lines += [
            f"instructions: {_flow(instructions)}  # guess"
            + (_plain(f"; also there: {', '.join(others)}") if others else ""),
            "",
        ]
    for kind in KINDS:
        lines += [
            f"{kind}:{' []' * (not parts[kind])}",
            *(_part_line(part, schema) for part in getattr(robot.embodiment, kind)),
        ]
    if tracking := tracking_parts(dataset, robot):
        lines += [
            "",
            "# guess: these actions track the state, so they are learnt as changes from it.",
        ]
        lines += ["steps:", f"  - {_flow({'step': 'relative_action', 'parts': tracking})}"]
    if absolute := [part.name for part in robot.embodiment.action if part.absolute and part.name not in tracking]:
        lines += ["", *_comment(f"guess: these actions stay absolute: {', '.join(absolute)}. {_STAYS_ABSOLUTE}")]
    lines += ["", "normalize: {default: q99, full_reach: true}  # absolute actions keep their extremes", ""]
    needed = {kind: sum(part.width or 0 for part in getattr(robot.embodiment, kind)) for kind in KINDS}
    overrides = [f"max_{kind}_dim={needed[kind]}" for kind in KINDS if needed[kind] > widths[kind]]
    overrides += [f"datasets.0.options.{key}={_flow(value)}" for key, value in options.items()]
    return RecipeDraft("\n".join(lines), builtins, overrides)


def _opened(path: str, entry: DatasetEntry) -> tuple[Dataset, dict[str, Any]]:
    """With the options that had to be added to the entry's."""
    added: dict[str, Any] = {}
    while True:
        try:
            settings = entry.model_dump(include={"stream", "format", "fps"})
            return open_dataset(path, entry.revision, options=added | entry.options, **settings), added
        except NeedsOptions as refusal:
            if refusal.options.keys() <= added.keys():
                raise
            added |= refusal.options


def _split(parts: tuple[Part, ...], schema: Schema) -> tuple[Part, ...]:
    """One of several columns keeps its name, which comes before those of any pieces."""
    if len(parts) == 1:
        return tuple(split_by_names(parts[0], schema))
    found = []
    for part in parts:
        pieces = split_by_names(part, schema)
        found += [one.with_changes(name=f"{part.name}_{one.name}") for one in pieces] if len(pieces) > 1 else [part]
    return tuple(found) if len({part.name for part in found}) == len(found) else parts


def _view_lines(robot: Robot) -> list[str]:
    roles = {view.name: camera_role(view.name) for view in robot.embodiment.listed_views}
    names = sorted(roles, key=lambda name: (roles[name] == "wrist", roles[name] == "wrist" and "right" in name))
    if [roles[name] for name in names] == ["exterior", "exterior", "wrist"]:
        layout = "wrist_wide  # guess: the wrist across the top, and the exterior views below"
    elif len(names) > 1:
        layout = "grid  # guess: top left, bottom left, top right, bottom right"
    else:
        layout = "single"
    views = {name: {"name": name, "exterior": True} if roles[name] == "exterior" else name for name in names}
    return [
        f"layout: {layout}",
        "views:",
        *(f"  - {_flow(views[name])}  # guess: {roles[name]} camera" for name in names),
    ]


def _part_line(part: Part, schema: Schema) -> str:
    keys: dict[str, Any] = {"name": part.name, "column": part.column, "slice": part.slice and list(part.slice)}
    keys = {key: value for key, value in keys.items() if value is not None}
    remark = (
        "guess, from the names" if part.slice else "the whole column" if part.column else f"from {schema.parts_file}"
    )
    if not part.absolute:
        keys["absolute"], remark = False, f"{remark}; guess: deltas or velocities"
    return f"  - {_flow(keys if len(keys) > 1 else part.name)}  # {part.width} wide; {remark}"


def _flow(value: Any) -> str:
    """One line of YAML, quoted wherever a dataset's names need it."""
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6).strip()[1:-1]


def _plain(text: str) -> str:
    """A dataset's names must not end a comment."""
    return str(regex.sub(r"[\p{C}\p{Zl}\p{Zp}]", " ", text))


def _comment(text: str) -> list[str]:
    return textwrap.wrap(
        _plain(text), 118, initial_indent="# ", subsequent_indent="# ", break_long_words=False, break_on_hyphens=False
    )
