"""`cotrain check`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from cotrain.cli.arguments import (
    AsJson,
    EmbodimentName,
    Overrides,
    Recipe,
    TokenizerName,
    output_of,
    recipe_from,
    say,
)

if TYPE_CHECKING:
    from cotrain.recipe.mixture import Episodes, Mixture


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
    from cotrain.artifacts.episode_lists import write_episode_lists
    from cotrain.loader.distributed import worker_count
    from cotrain.tools.check.run import check as run_checks
    from cotrain.tools.check.waste import waste_lines

    mixture = recipe_from(recipe, overrides, embodiment, tokenizer).without_stores
    listed = _listed_already(mixture, output_of(mixture, bad_episodes)) if bad_episodes else {}
    report = run_checks(mixture, deep=deep, workers=worker_count(mixture, 1))
    errors, warnings = report.count("error"), report.count("warning")
    if as_json:
        findings = [finding.as_json() for finding in report.findings]
        say(
            json.dumps(
                {
                    "errors": errors,
                    "warnings": warnings,
                    "datasets": report.datasets,
                    "waste": report.waste,
                    "findings": findings,
                },
                indent=1,
            )
        )
    else:
        for finding in report.findings:
            heading = f"{finding.severity} [{finding.code}] {': '.join(filter(None, [finding.dataset, finding.where]))}"
            say(heading, colour="red" if finding.severity == "error" else "yellow")
            say(f"  {finding.message}\n  Fix: {finding.fix}")
        for name, figures in report.datasets.items():
            clamped = (
                f"; normalising clamps {figures['clamped_share']:.1%} of the values"
                if "clamped_share" in figures
                else ""
            )
            say(f"{name}: {', '.join(f'{figures[key]:,} {key}' for key in ('episodes', 'steps', 'windows'))}{clamped}.")
            for removal in cast("list[str]", figures.get("removed", [])):
                say(f"{name}: {removal}.")
        wastes: dict[str, Any] = {name: one["waste"] for name, one in report.datasets.items() if "waste" in one}
        for line in waste_lines(report.waste, wastes) if report.waste else ():
            say(line)
        say(f"{errors} error(s), {warnings} warning(s)." + ("" if deep else " --deep also decodes every frame."))
    if bad_episodes:
        write_episode_lists(bad_episodes, listed, report.bad_episodes())
        say(f"Wrote {bad_episodes}.", error=as_json)
    raise typer.Exit(1 if errors else 0)


def _listed_already(recipe: "Mixture", path: Path) -> dict[str, "Episodes"]:
    """A bare list belongs to the datasets that exclude by it, or else to the only one."""
    from cotrain.artifacts.episode_lists import lists_to_extend
    from cotrain.mixture.entries import resolve_entries

    entries = resolve_entries(recipe, allow_empty_globs=True)
    owners = [
        entry.name
        for entry in entries
        if len(entries) == 1
        or (isinstance(file := entry.exclude_episodes, str) and Path(file).resolve() == path.resolve())
    ]
    return lists_to_extend(path, [entry.names for entry in entries], bare_list_for=owners)
