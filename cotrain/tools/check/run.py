"""Run every check on every dataset. One that cannot even be opened does not hide the others' findings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from cotrain.errors import CotrainError, Outage, listing
from cotrain.mixture.dataset import BoundDataset, embodiment_identity, held_out_together, with_ids
from cotrain.mixture.entries import resolve_entries, setting_up
from cotrain.mixture.mixture import recipe_weights
from cotrain.mixture.statistics import borrowed, lenders, pinned_pools, statistics_groups, statistics_of
from cotrain.recipe.mixture import Mixture
from cotrain.sampling.sampler import shares_at
from cotrain.text.tokenizer import Tokenizer, load_tokenizer
from cotrain.tools.check.data import (
    check_instructions,
    check_pooling,
    check_statistics,
    check_stored_quantiles,
    check_tables,
    check_windows,
)
from cotrain.tools.check.findings import Finding, Severity
from cotrain.tools.check.videos import check_videos
from cotrain.tools.check.waste import Waste, overall, waste_of


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    datasets: dict[str, dict[str, object]] = field(default_factory=dict)  # figures, for those that could be opened
    waste: Waste = field(default_factory=dict)  # of the whole mixture, at its first shares
    unreachable: set[str | None] = field(default_factory=set)  # the datasets whose checks an outage cut short

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    def bad_episodes(self) -> dict[str, list[int | str]]:
        """By dataset: the episodes that have an error."""
        errors = [finding for finding in self.findings if finding.severity == "error"]
        return {
            name: sorted({label for one in errors if one.dataset == name for label in one.labels})
            for name in self.datasets
        }

    @contextmanager
    def catching(self, code: str, dataset: str | None, where: str, severity: Severity = "error") -> Iterator[None]:
        try:
            yield
        except Outage as error:  # which says nothing of any episode
            self.unreachable.add(dataset)
            self.findings.append(Finding.of_error(error, "outage", dataset, where, severity))
        except CotrainError as error:
            self.findings.append(Finding.of_error(error, code, dataset, where, severity))


def check(recipe: Mixture, *, deep: bool, workers: int) -> Report:
    with setting_up(recipe):
        return _checked(recipe, deep=deep, workers=workers)


def _checked(recipe: Mixture, *, deep: bool, workers: int) -> Report:
    report = Report()
    tokenizer: Tokenizer | None = None
    with report.catching("tokenizer", None, "tokenizer, so prompts are not measured", "warning"):
        tokenizer = load_tokenizer(recipe.tokenizer)
    opened, expected = _open_datasets(recipe, report)
    datasets = with_ids(held_out_together(opened))
    shares: list[float] = []
    if len(datasets) == expected and datasets:
        with report.catching("no_windows", None, "datasets"):
            shares = shares_at(recipe_weights(datasets, recipe), [0])[0].tolist()
    report.findings += _colliding_ids(datasets)

    for dataset in datasets:
        index = dataset.index
        report.datasets[dataset.name] = {
            "episodes": len(index.ids),
            "steps": int(index.lengths.sum()),
            "windows": dataset.training.count,
            "removed": dataset.curation,
        }
        fix = "Nothing is needed, if that is as meant."
        report.findings += [Finding.about(dataset, [], "warning", "adjusted", note, fix) for note in dataset.notes]
        checks: list[Iterator[Finding]] = [
            check_tables(dataset),
            check_videos(dataset, deep=deep, workers=workers),
            check_windows(dataset),
            check_instructions(dataset, recipe, tokenizer),
            check_stored_quantiles(dataset, recipe),
        ]
        for findings in checks:
            if dataset.name in report.unreachable:  # each check would wait as long again
                break
            with report.catching("set_up", dataset.name, dataset.entry.path):
                report.findings += findings
    _check_statistics(datasets, recipe, report)
    if shares and not report.unreachable:
        with suppress(CotrainError):  # a camera that cannot be read, which the checks above have reported
            _measure_waste(datasets, shares, recipe, report)
    report.findings.sort(key=lambda finding: finding.severity != "error")
    return report


def _measure_waste(datasets: Sequence[BoundDataset], shares: Sequence[float], recipe: Mixture, report: Report) -> None:
    views = max(len(dataset.robot.cameras) for dataset in datasets)
    drawn = {
        one.name: (waste_of(one, recipe, views), share) for one, share in zip(datasets, shares, strict=True) if share
    }
    report.waste = overall(*zip(*drawn.values(), strict=True))
    for name, ((waste, _), _) in drawn.items():
        report.datasets[name]["waste"] = waste


def _open_datasets(recipe: Mixture, report: Report) -> tuple[list[BoundDataset], int]:
    """Those that open, and how many there should be."""
    entries = resolve_entries(recipe, allow_empty_globs=True)
    matched = {entry.group for entry in entries}
    unmatched = [entry for group, entry in enumerate(recipe.datasets) if group not in matched]
    for entry in unmatched:
        with report.catching("set_up", entry.name, entry.path):
            resolve_entries(recipe.with_changes(datasets=(entry,)))  # for its message
    datasets = []
    for entry in entries:
        with report.catching("set_up", entry.name, entry.path):
            datasets.append(BoundDataset.open(entry, recipe))
    return datasets, len(entries) + len(unmatched)


def _check_statistics(datasets: Sequence[BoundDataset], recipe: Mixture, report: Report) -> None:
    sound: list[BoundDataset] = []
    groups: list[list[BoundDataset]] = []
    with report.catching("statistics", None, "datasets"):
        groups = statistics_groups(datasets, recipe)
        for borrower, lender in lenders(datasets, recipe):
            group = next(group for group in groups if any(one is lender for one in group))
            borrowed(borrower, statistics_of(group, recipe)[0], recipe)
    for group in groups:
        if report.unreachable.isdisjoint(dataset.name for dataset in group):
            with report.catching("statistics", group[0].name, group[0].entry.path):
                findings, clamped_shares = check_statistics(group, recipe)
                report.findings += findings
                for name, share in clamped_shares.items():
                    report.datasets[name]["clamped_share"] = share
                sound += group
    for group in pinned_pools(sound, recipe):
        with report.catching("statistics", group[0].name, group[0].entry.path):
            report.findings += check_pooling(group, recipe)


def _colliding_ids(datasets: Sequence[BoundDataset]) -> Iterator[Finding]:
    users: dict[int | None, dict[str, str]] = defaultdict(dict)
    for dataset in datasets:
        users[dataset.robot.embodiment.id][embodiment_identity(dataset)] = (
            f"{dataset.robot.embodiment.name} ({dataset.name})"
        )
    for number, names in users.items():
        if len(names) > 1:
            message = f"Different embodiments share the id {number}: {listing(names.values())}."
            yield Finding(
                "warning", "colliding_ids", None, "datasets", message, "Give one another `id`, or `embodiment_id`."
            )
