"""The commands that write files for later use: init and export."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from cotrain.cli.arguments import (
    EmbodimentName,
    Overrides,
    Recipe,
    TokenizerName,
    output_of,
    parse_overrides,
    recipe_from,
    say,
    writable,
)
from cotrain.errors import CotrainError
from cotrain.output import write_text


def init(
    dataset: Annotated[str, typer.Argument(help="A dataset folder, or hf://owner/name.", show_default=False)],
    overrides: Overrides = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The recipe to write.")] = Path("robot.yaml"),
    force: Annotated[bool, typer.Option("--force", help="Overwrite it if it exists.")] = False,
) -> None:
    """Write an embodiment recipe for a dataset."""
    from cotrain.recipe.loading import load_mixture
    from cotrain.tools.init.draft import draft_embodiment

    if os.path.lexists(output) and not force:
        raise CotrainError("exists already.", "Choose another --output, or add --force to overwrite it.", file=output)
    dataset = os.path.expanduser(dataset)  # noqa: PTH111 - Path.expanduser raises on an unknown user
    recipe = load_mixture({"datasets": [{"path": "."}]}, parse_overrides(overrides or []))  # for all keys but the path
    draft = draft_embodiment(dataset, recipe.datasets[0])
    write_text(writable(output, dataset), draft.text)
    say(f"Wrote {output}. Read the lines marked as guesses.")
    for name in draft.fitting_builtins:
        say(f"The built-in {name} fits this dataset too: --embodiment {name}")
    arguments = shlex.join([dataset, "--embodiment", str(output), *draft.overrides, *(overrides or [])])
    say(f"Next:\n  cotrain check {arguments}\n  cotrain preview {arguments} -o look.html")


def export(
    recipe: Recipe,
    overrides: Overrides = None,
    embodiment: EmbodimentName = None,
    tokenizer: TokenizerName = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")] = Path("cotrain-export"),
) -> None:
    """Write each dataset's processor, and a metadata.json for DreamZero's server."""
    from cotrain.mixture.mixture import BoundMixture
    from cotrain.tools.export import export as write_export
    from cotrain.tools.export import export_paths

    mixture = recipe_from(recipe, overrides, embodiment, tokenizer)
    bound = BoundMixture.open(mixture.without_stores, videos=False)
    for path in export_paths(bound, output):  # a folder has its dataset's name, so it could be that dataset
        output_of(mixture, path)
    for path in write_export(bound, output):
        say(f"Wrote {path}")
