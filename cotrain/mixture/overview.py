"""The mixture as a table to read."""

import io
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.mixture import Mixture
from cotrain.sampling.shares import knots, shares_at


def overview(recipe: Mixture, mixture: BoundMixture | None) -> str:
    window, video = recipe.window, recipe.video
    shape = f"{window.frames} frames of {video.height}x{video.width} and {window.steps} actions a sample"
    table = as_text(mixture_rows(mixture) if mixture else _recipe_rows(recipe))
    removals = [f"{one.name}: {removal}." for one in (mixture.datasets if mixture else ()) for removal in one.removals]
    commits = [f"{name} is commit {commit}." for name, commit in (mixture.commits if mixture else {}).items()]
    return "\n".join([shape, table, *removals, *commits])


def mixture_rows(mixture: BoundMixture) -> list[list[str]]:
    """A heading, then a row for each dataset."""
    rows = [
        ["dataset", "embodiment", "id", "share", "episodes", "held out", "windows", "fps", "views", "state", "action"]
    ]
    first, last = shares_at(mixture.weights, [0, knots(mixture.weights)[-1]])
    for dataset, before, after in zip(mixture.datasets, first, last, strict=True):
        embodiment, space = dataset.robot.embodiment, dataset.chain.output
        share = f"{before:.1%}" if abs(before - after) < 5e-4 else f"{before:.1%} -> {after:.1%}"
        counts = [len(dataset.held_out), int(dataset.held_out.sum()), dataset.training.count]
        sizes = [len(dataset.robot.cameras), len(space.dimensions("state")), len(space.dimensions("action"))]
        numbers = [*(f"{count:,}" for count in counts), f"{dataset.robot.steps_per_second:g}", *map(str, sizes)]
        rows.append([dataset.name, embodiment.name, str(embodiment.id), share, *numbers])
    return rows


def _recipe_rows(recipe: Mixture) -> list[list[str]]:
    """What can be said before any dataset is opened."""
    rows = [["path", "embodiment", "weight"]]
    for entry in recipe.datasets:
        weight = (
            "by size"
            if recipe.size_temperature
            else entry.schedule or f"{1 if entry.weight is None else entry.weight:g}"
        )
        rows.append([entry.path, str(getattr(entry.embodiment, "name", entry.embodiment or "inferred")), str(weight)])
    return rows


def as_text(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns. Cells come from datasets, so they are never read as markup."""
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    Console(file=(text := io.StringIO()), width=10**6, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
