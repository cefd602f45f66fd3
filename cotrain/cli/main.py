"""The `cotrain` command."""

import importlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from cotrain import __version__
from cotrain.cli import check, init_export, precompute, preview, stats, training
from cotrain.cli.arguments import say, show_logs
from cotrain.errors import CotrainError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in (
    training.demo,
    init_export.init,
    check.check,
    preview.preview,
    stats.stats,
    training.fit,
    training.bench,
    init_export.export,
):
    app.command()(command)
app.add_typer(precompute.app, name="precompute")


def _show_version(asked: bool) -> None:
    if asked:
        say(f"cotrain {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    modules: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE", help="Import this first, to register steps of your own."),
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Feed video-diffusion robot models from a mixture of robot and human video datasets."""
    show_logs()
    for module in modules or []:
        _import(module)


def _import(module: str) -> None:
    """A file, or a module's name."""
    path, fix = Path(module), "Name a .py file, or a module that is installed."
    name = path.name.removesuffix(".py")
    is_file = path.suffix == ".py"
    if not name or name.startswith(".") or (is_file and ("." in name or not path.is_file())):
        raise CotrainError(f"--import {module}: is not a module that Python can import.", fix)
    sys.path.append(str(path.parent.absolute()))
    try:
        origin = getattr(importlib.import_module(name), "__file__", None)
    except ModuleNotFoundError as error:
        raise CotrainError(f"--import {module}: {error}.", fix) from None
    if is_file and not (origin and path.samefile(origin)):
        raise CotrainError(f"--import {module}: another module is called {name!r} already.", "Rename the file.")


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="cotrain")
    except CotrainError as error:
        say(f"error: {error}", colour="red", error=True)
        sys.exit(1)
    except OSError as error:  # input files have their own messages, so this is an output
        if error.filename is None:
            raise
        say(f"error: {error.filename}: {error.strerror}. Choose another path.", colour="red", error=True)
        sys.exit(1)
