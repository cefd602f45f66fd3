"""The mixture as a table to read."""

from collections.abc import Sequence

from cotrain.loading.corpus import Corpus
from cotrain.recipe.mixture import Mixture


def corpus_rows(corpus: Corpus) -> list[list[str]]:
    """A heading, then a row for each dataset."""
    rows = [
        ["dataset", "embodiment", "id", "share", "episodes", "held out", "windows", "fps", "views", "state", "action"]
    ]
    first, last = corpus.shares.at(0), corpus.shares.at(corpus.shares.positions[-1])
    for source, before, after in zip(corpus.sources, first, last, strict=True):
        embodiment, space = source.robot.embodiment, source.chain.output
        share = f"{before:.1%}" if abs(before - after) < 5e-4 else f"{before:.1%} -> {after:.1%}"
        counts = [len(source.held_out), int(source.held_out.sum()), source.training.count]
        sizes = [len(source.robot.cameras), len(space.dimensions("state")), len(space.dimensions("action"))]
        numbers = [*(f"{count:,}" for count in counts), f"{source.robot.steps_per_second:g}", *map(str, sizes)]
        rows.append([source.name, embodiment.name, str(embodiment.id), share, *numbers])
    return rows


def recipe_rows(recipe: Mixture) -> list[list[str]]:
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
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    )
