"""The commands that look at data before a run: check, preview and stats."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cotrain.cli.arguments import (
    AsJson,
    EmbodimentName,
    Overrides,
    Recipe,
    TokenizerName,
    output_of,
    recipe_from,
)
from cotrain.cli.terminal import say, say_table
from cotrain.errors import CotrainError
from cotrain.output import write_text

if TYPE_CHECKING:
    from cotrain.recipe.mixture import Episodes, Mixture

log = logging.getLogger(__name__)

_STATISTICS = ("mean", "std", "min", "q01", "q50", "q99", "max")


def check(
    recipe: Recipe,
    overrides: Overrides = None,
    embodiment: EmbodimentName = None,
    tokenizer: TokenizerName = None,
    deep: Annotated[bool, typer.Option("--deep", help="Decode every frame.")] = False,
    bad_episodes: Annotated[
        Path | None, typer.Option(help="Write the episodes with errors here, for `exclude_episodes`.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find what would stop training, lose samples or mislead the model. Exits with 1 on errors."""
    from cotrain.loading.threads import worker_count
    from cotrain.recipe.episode_lists import write_episode_lists
    from cotrain.tools.check.running import check as run_checks

    mixture = recipe_from(recipe, overrides, embodiment, tokenizer)
    listed = _listed_already(mixture, output_of(mixture, bad_episodes)) if bad_episodes else {}
    report = run_checks(mixture, deep=deep, workers=worker_count(mixture.num_workers, 1))
    errors, warnings = report.count("error"), report.count("warning")
    if as_json:
        findings = [asdict(finding) for finding in report.findings]
        say(
            json.dumps(
                {"errors": errors, "warnings": warnings, "datasets": report.datasets, "findings": findings}, indent=1
            )
        )
    else:
        for finding in report.findings:
            heading = f"{finding.severity} [{finding.code}] {': '.join(filter(None, [finding.dataset, finding.place]))}"
            say(heading, colour="red" if finding.severity == "error" else "yellow")
            say(f"  {finding.message}\n  Mend: {finding.mend}")
        for name, figures in report.datasets.items():
            clamped = (
                f"; normalising clamps {figures['clamped_share']:.1%} of the values"
                if "clamped_share" in figures
                else ""
            )
            say(f"{name}: {', '.join(f'{figures[key]:,} {key}' for key in ('episodes', 'steps', 'windows'))}{clamped}.")
        say(f"{errors} error(s), {warnings} warning(s)." + ("" if deep else " --deep also decodes every frame."))
    if bad_episodes:
        write_episode_lists(bad_episodes, listed, report.bad_episodes())
        say(f"Wrote {bad_episodes}.", error=as_json)
    raise typer.Exit(1 if errors else 0)


def _listed_already(recipe: "Mixture", path: Path) -> dict[str, "Episodes"]:
    """A bare list belongs to the datasets that exclude by it, or else to the only one."""
    from cotrain.loading.selection import members_of
    from cotrain.recipe.episode_lists import lists_to_extend

    members = members_of(recipe, allow_empty_globs=True)
    owners = [
        member.name
        for member in members
        if len(members) == 1
        or (isinstance(file := member.entry.exclude_episodes, str) and Path(file).resolve() == path.resolve())
    ]
    return lists_to_extend(path, [member.names for member in members], bare_list_for=owners)


def preview(
    recipe: Recipe,
    overrides: Overrides = None,
    embodiment: EmbodimentName = None,
    tokenizer: TokenizerName = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A page (.html), a contact sheet (.png) or a clip (.mp4).")
    ] = Path("look.html"),
    position: Annotated[
        int | None, typer.Option(min=0, max=10**18, help="Show the training sample at this position.")
    ] = None,
    clips: Annotated[int, typer.Option(min=1, help="Clips for each dataset.")] = 3,
) -> None:
    """Show what the model will see."""
    from itertools import chain

    from cotrain.loading.corpus import Corpus
    from cotrain.text.tokenizer import load_tokenizer
    from cotrain.tools.preview.choosing import examples, sample_at
    from cotrain.tools.preview.page import frames_per_second, render_page
    from cotrain.tools.preview.pictures import contact_sheet, write_clip

    if (kind := output.suffix.lower()) not in (".html", ".png", ".mp4"):
        raise CotrainError(f"{output}: the ending says what to write. Use .html, .png or .mp4.")
    mixture = recipe_from(recipe, overrides, embodiment, tokenizer)
    output_of(mixture, output)
    corpus = Corpus.open(mixture)
    corpus.probe_cameras()
    samples = examples(corpus, clips) if position is None else iter([sample_at(corpus, position)])
    if kind == ".png":
        contact_sheet(samples, [source.name for source in corpus.sources]).save(output)
    elif kind == ".mp4":
        first = next(samples)
        frames = chain.from_iterable(sample["images"] for sample in chain([first], samples))
        write_clip(output, frames, frames_per_second(corpus, int(first["dataset_index"])))
    else:
        try:
            counter = load_tokenizer(mixture.tokenizer)
        except CotrainError as error:
            log.warning("Going on without token counts: %s", error)
            counter = None
        write_text(output, render_page(corpus, samples, counter))
    say(f"Wrote {output}.")


def stats(
    recipe: Recipe,
    overrides: Overrides = None,
    embodiment: EmbodimentName = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write them here, for `statistics.file`.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compute the statistics, cache them, and show them. Opens no video."""
    import numpy as np

    from cotrain.loading.corpus import Corpus, statistics_groups
    from cotrain.statistics.pinned import holds_statistics, statistics_json
    from cotrain.steps.space import KINDS
    from cotrain.tools.distributions import dimension_labels

    mixture = recipe_from(recipe, overrides, embodiment)
    if output and output_of(mixture, output).exists() and not holds_statistics(output):
        raise CotrainError(f"{output}: exists, and is not a file of statistics. Choose another --output.")
    corpus = Corpus.open(mixture)
    pairs = zip(corpus.sources, corpus.statistics, strict=True)
    text = statistics_json({source.name: (source.robot.embodiment, numbers) for source, numbers in pairs})
    if output:
        write_text(output, text)
        say(f"Wrote {output}.", error=as_json)
    if as_json:
        say(text)
        return
    for first, *others in statistics_groups(corpus.sources, mixture):
        numbers, rows = corpus.statistics[corpus.place_of(first.name)], []
        for kind in KINDS:
            space = first.chain.output[kind]
            places = [
                (name, at, dimension) for name, part in space.items() for at, dimension in enumerate(part.dimensions)
            ]
            for label, (name, at, dimension) in zip(dimension_labels(first, kind), places, strict=True):
                if dimension.real and (part := numbers[kind].get(name)):
                    cells = [f"{np.atleast_2d(part[key])[-1, at]: .4g}" if key in part else "" for key in _STATISTICS]
                    rows.append([f"{kind} {label}{' (relative)' * dimension.relative}", *cells])
        say(f"{first.robot.embodiment.name}: {', '.join(source.name for source in (first, *others))}")
        say_table([["", *(f" {key}" for key in _STATISTICS)], *rows] if rows else [["Nothing to normalise."]])
        say()
    if mixture.statistics.per_horizon:
        say("Relative actions are shown for the last step of a block; --json has every step.")
