"""`cotrain stats`."""

from pathlib import Path
from typing import Annotated

import typer

from cotrain.cli.arguments import (
    AsJson,
    EmbodimentName,
    Overrides,
    Recipe,
    output_of,
    recipe_from,
    say,
    say_table,
)
from cotrain.errors import CotrainError
from cotrain.output import write_text

_STATISTICS = ("mean", "std", "min", "q01", "q50", "q99", "max")


def stats(
    recipe: Recipe,
    overrides: Overrides = None,
    embodiment: EmbodimentName = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write them here, for `statistics.file`.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compute the statistics, cache them, and show them. Fetches no video."""
    import numpy as np

    from cotrain.artifacts.statistics import holds_statistics, statistics_json
    from cotrain.mixture.diagnostics import dimension_labels
    from cotrain.mixture.mixture import BoundMixture
    from cotrain.mixture.statistics import owner_of, statistics_groups
    from cotrain.steps.space import KINDS

    mixture = recipe_from(recipe, overrides, embodiment)
    if output and output_of(mixture, output).exists() and not holds_statistics(output):
        raise CotrainError("exists, and is not a file of statistics.", "Choose another --output.", file=output)
    bound = BoundMixture.open(mixture, videos=False)
    text = statistics_json(zip(map(owner_of, bound.datasets), bound.statistics, strict=True))
    if output:
        write_text(output, text)
        say(f"Wrote {output}.", error=as_json)
    if as_json:
        say(text)
        return
    for first, *others in statistics_groups(bound.datasets, mixture):
        numbers, rows = bound.statistics[bound.index_of(first.name)], []
        for kind in KINDS:
            space = first.chain.output[kind]
            dimensions = [
                (name, at, dimension) for name, part in space.items() for at, dimension in enumerate(part.dimensions)
            ]
            for label, (name, at, dimension) in zip(dimension_labels(first, kind), dimensions, strict=True):
                if dimension.real and (part := numbers[kind].get(name)):
                    cells = [f"{np.atleast_2d(part[key])[-1, at]: .4g}" if key in part else "" for key in _STATISTICS]
                    rows.append([f"{kind} {label}{' (relative)' * dimension.relative}", *cells])
        say(f"{first.robot.embodiment.name}: {', '.join(dataset.name for dataset in (first, *others))}")
        say_table([["", *(f" {key}" for key in _STATISTICS)], *rows] if rows else [["Nothing to normalise."]])
        say()
    if mixture.statistics.per_horizon:
        say("Relative actions are shown for the last step of a block; --json has every step.")
