"""Write the editors' JSON Schemas and the recipe reference from the recipe's models."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from cotrain.formats.clips.table import ClipOptions
from cotrain.formats.hdf5.options import Derived, Layout, Source
from cotrain.formats.rlds.metadata import RldsOptions
from cotrain.recipe.conditions import Condition
from cotrain.recipe.embodiment import ColumnSlice, Embodiment, FoundViews, Part, View
from cotrain.recipe.loading import CONFIGS, builtin_embodiments, load_embodiment
from cotrain.recipe.mixture import ArrayFiles, DatasetEntry, Mixture
from cotrain.steps.base import REGISTERED

PAGE = Path(__file__).parents[1] / "docs/recipes.md"
MARKER = "<!-- scripts/reference.py writes the rest of this page. -->\n"
SECTIONS: dict[str, type[BaseModel]] = {
    "## Mixture": Mixture,
    "### A dataset's entry": DatasetEntry,
    "### Annotations in arrays": ArrayFiles,
    "### A condition": Condition,
    "## Embodiment": Embodiment,
    "### A view": View,
    "### In place of a list of views": FoundViews,
    "### A part": Part,
    "### A part's alias": ColumnSlice,
    "## Options of video folders": ClipOptions,
    "## Options of RLDS": RldsOptions,
    "## Options of HDF5": Layout,
    "### A new column": Derived,
    "### A source": Source,
}


def generated_files() -> dict[Path, str]:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    sections = [_table(title, ["Key", "Default", "Meaning"], _keys(model)) for title, model in SECTIONS.items()]
    sections.append(_table("## Steps", ["`step`", "Settings", "What it does"], _steps()))
    sections.append(_table("## Built-in embodiments", ["Name", "Id", "Layout", "For"], _embodiments()))
    files = {PAGE: introduction + MARKER + "".join(sections)}
    for model in (Mixture, Embodiment):
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **model.model_json_schema()}
        files[CONFIGS / f"schemas/{model.__name__.lower()}.schema.json"] = json.dumps(schema, indent=1) + "\n"
    return files


def _table(title: str, heading: list[str], rows: Iterator[list[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return f"\n{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[list[str]]:
    """A section that has no table of its own is spelt out with dotted keys."""
    for name, field in sorted(model.model_fields.items(), key=lambda item: not item[1].is_required()):
        inner = _section(field.annotation)
        if field.description or not inner:
            yield [f"`{prefix}{name}`", _default(field), _meaning(f"{model.__name__}.{name}", field)]
        if inner and inner not in SECTIONS.values():
            yield from _keys(inner, f"{prefix}{name}.")


def _section(annotation: Any) -> type[BaseModel] | None:
    kinds = (annotation,) if get_origin(annotation) in (None, tuple, dict) else get_args(annotation)
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if default in (None, (), {}) or isinstance(default, BaseModel):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def _meaning(name: str, field: FieldInfo) -> str:
    if not field.description:
        raise ValueError(f"{name} has no docstring.")
    literals = [kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal]
    choices = [f"`{choice}`" for literal in literals for choice in get_args(literal)]
    listed = f" One of {', '.join(choices)}." if 1 < len(choices) < 9 else ""
    return " ".join(field.description.split()) + listed


def _steps() -> Iterator[list[str]]:
    for name, step in sorted(REGISTERED.items()):
        if step.__module__.startswith("cotrain."):
            yield [f"`{name}`", ", ".join(f"`{key}`" for key in step.model_fields), str(step.__doc__)]


def _embodiments() -> Iterator[list[str]]:
    for name in builtin_embodiments():
        comment = (CONFIGS / f"embodiments/{name}.yaml").read_text(encoding="utf-8").splitlines()[0]
        embodiment = load_embodiment(name)
        purpose = comment.removeprefix("# ").partition(". ")[0].removesuffix(".")
        yield [f"`{name}`", str(embodiment.id), f"`{embodiment.layout}`", purpose]


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
