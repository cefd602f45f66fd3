"""What the commands share: their arguments, the recipe that those add up to, and printing."""

import glob
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cotrain.errors import CotrainError
from cotrain.output import refuse_inside

if TYPE_CHECKING:
    from cotrain.recipe.mixture import Mixture


_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

Recipe = Annotated[
    str, typer.Argument(help="A mixture recipe, or a dataset's folder or address (s3://, hf://).", show_default=False)
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Recipe overrides, such as batch_size=4 or video.height=320.", show_default=False
    ),
]
EmbodimentName = Annotated[
    str | None, typer.Option("--embodiment", "-e", help="For a bare dataset: a built-in name or a file.")
]
TokenizerName = Annotated[
    str | None, typer.Option("--tokenizer", help="A hub name or a folder, in place of the recipe's.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def say(text: str = "", *, colour: str | None = None, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    shown = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    typer.secho(shown.encode(encoding, "backslashreplace").decode(encoding), file=stream, fg=colour)


def say_table(rows: Sequence[Sequence[str]]) -> None:
    from cotrain.mixture.mixture import as_text

    say(as_text(rows))


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:  # a command may open its datasets twice
            self._said.add(message)
            say(f"{'warning' if record.levelno >= logging.WARNING else 'note'}: {message}", error=True)


def show_logs() -> None:
    logger = logging.getLogger("cotrain")
    logger.handlers = [handler for handler in logger.handlers if not isinstance(handler, _Handler)] + [_Handler()]
    logger.setLevel(logging.INFO)


def recipe_from(
    source: str, overrides: list[str] | None, embodiment: str | None, tokenizer: str | None = None
) -> "Mixture":
    from cotrain.mixture.fine_tuning import load_recipe
    from cotrain.recipe.loading import is_dataset_file, read_yaml

    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    flags = {"datasets.0.embodiment": embodiment, "tokenizer": tokenizer}
    words = [
        *(overrides or []),
        *(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in flags.items() if value),
    ]
    if "://" not in source and not os.path.exists(path):  # noqa: PTH110
        if glob.has_magic(source):
            return load_recipe({"datasets": [{"path": source}]}, parse_overrides(words))
        raise CotrainError(
            f"{source}: no such file or folder.", "Give a mixture recipe, a dataset folder or hf://owner/name."
        )
    if path.is_file() and not is_dataset_file(path):
        keys = read_yaml(path)
        if isinstance(keys, dict) and "datasets" not in keys and keys.keys() & {"views", "state", "action", "extends"}:
            raise CotrainError(
                f"{source}: this is an embodiment recipe.", f"Give the dataset, with --embodiment {source}."
            )
        if embodiment:
            raise CotrainError(
                "--embodiment is for a bare dataset.", f"In {source}, give each dataset its `embodiment`."
            )
    return load_recipe(source, parse_overrides(words))


def parse_overrides(words: list[str]) -> dict[str, Any]:
    """["a.b=1"] as {"a": {"b": 1}}. Values are YAML."""
    from cotrain.recipe.loading import parse_yaml

    changes: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not key:
            raise CotrainError(f"{word!r} is not an override.", "Write KEY=VALUE, such as batch_size=4.")
        *sections, last = key.split(".")
        level = changes
        for section in sections:
            level = level.setdefault(section, {})
            if not isinstance(level, dict):
                raise CotrainError(
                    f"{word!r} changes a part of {section!r}, which another override replaces.", "Keep one."
                )
        level[last] = parse_yaml(value, f"override {key}")
    return changes


def writable(path: Path, *datasets: str) -> Path:
    """`path`, with its folder made, unless it lies in one of the datasets."""
    refuse_inside(str(path), datasets)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def output_of(recipe: "Mixture", path: Path) -> Path:
    """As `writable`, and neither pinned statistics nor a choice of episodes that the recipe reads."""
    from cotrain.artifacts.state import PROCESSOR_FILE
    from cotrain.mixture.entries import resolve_entries

    files = [file for one in recipe.datasets for file in (one.statistics, one.episodes, one.validation_episodes)]
    for file in (Path(file) for file in (recipe.statistics.file, *files) if isinstance(file, str)):
        if path.resolve() == (file / PROCESSOR_FILE if file.is_dir() else file).resolve():
            raise CotrainError(
                "the recipe reads this file, and writing would replace it.", "Choose another path.", file=path
            )
    return writable(path, *(entry.path for entry in resolve_entries(recipe, allow_empty_globs=True)))
