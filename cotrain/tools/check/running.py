"""Run every check on every dataset. One that cannot even be opened does not hide the others' findings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from cotrain.errors import CotrainError, listing
from cotrain.loading.corpus import codec_of, embodiment_identity, shares_of, statistics_groups, statistics_of, with_ids
from cotrain.loading.selection import members_of
from cotrain.loading.source import Source
from cotrain.recipe.mixture import Mixture
from cotrain.text.tokenizer import Tokenizer, load_tokenizer
from cotrain.tools.check.findings import Finding, Severity
from cotrain.tools.check.instructions import check_instructions
from cotrain.tools.check.tables import check_normalising, check_stored_quantiles, check_tables, check_windows
from cotrain.tools.check.videos import check_videos
from cotrain.tools.distributions import distributions


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    datasets: dict[str, dict[str, object]] = field(default_factory=dict)  # figures, for those that could be opened

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    def bad_episodes(self) -> dict[str, list[int]]:
        """By dataset: the episodes that have an error."""
        errors = [finding for finding in self.findings if finding.severity == "error"]
        return {
            name: sorted({number for one in errors if one.dataset == name for number in one.episodes})
            for name in self.datasets
        }

    @contextmanager
    def catching(self, code: str, dataset: str | None, place: str, severity: Severity = "error") -> Iterator[None]:
        try:
            yield
        except CotrainError as error:
            self.findings.append(Finding.of_error(error, code, dataset, place, severity))


def check(recipe: Mixture, *, deep: bool, workers: int) -> Report:
    report = Report()
    tokenizer: Tokenizer | None = None
    with report.catching("tokenizer", None, "tokenizer, so prompts are not measured", "warning"):
        tokenizer = load_tokenizer(recipe.tokenizer)
    opened, expected = _open_sources(recipe, report)
    sources = with_ids(opened)
    if len(sources) == expected and sources:
        with report.catching("no_windows", None, "datasets"):
            shares_of(sources, recipe)
    report.findings += _colliding_ids(sources)

    for source in sources:
        index = source.reader.index
        report.datasets[source.name] = {
            "episodes": len(index.ids),
            "steps": int(index.lengths.sum()),
            "windows": source.training.count,
        }
        mend = "Nothing is needed, if that is as meant."
        report.findings += [Finding.about(source, [], "warning", "adjusted", note, mend) for note in source.notes]
        checks: list[Iterator[Finding]] = [
            check_tables(source),
            check_videos(source, deep=deep, workers=workers),
            check_windows(source),
            check_instructions(source, recipe, tokenizer),
            check_stored_quantiles(source, recipe),
        ]
        for findings in checks:
            with report.catching("set_up", source.name, source.member.path):
                report.findings += findings
    for group in statistics_groups(sources, recipe):
        with report.catching("statistics", group[0].name, group[0].member.path):
            _check_statistics(group, recipe, report)
    report.findings.sort(key=lambda finding: finding.severity != "error")
    return report


def _open_sources(recipe: Mixture, report: Report) -> tuple[list[Source], int]:
    """Those that open, and how many there should be."""
    members = members_of(recipe, allow_empty_globs=True)
    matched = {member.group for member in members}
    unmatched = [entry for group, entry in enumerate(recipe.datasets) if group not in matched]
    for entry in unmatched:
        with report.catching("set_up", entry.name, entry.path):
            members_of(recipe.with_changes(datasets=(entry,)))  # for its message
    sources = []
    for member in members:
        with report.catching("set_up", member.name, member.path):
            sources.append(Source.open(member, recipe))
    return sources, len(members) + len(unmatched)


def _check_statistics(group: Sequence[Source], recipe: Mixture, report: Report) -> None:
    statistics, _ = statistics_of(group, recipe)  # what they leave out has its own findings
    for source in group:
        spread = distributions(source, codec_of(source, statistics, recipe))
        report.findings += check_normalising(source, statistics, spread)
        if spread:
            report.datasets[source.name]["clamped_share"] = sum(one.clamped for one in spread) / len(spread)


def _colliding_ids(sources: Sequence[Source]) -> Iterator[Finding]:
    users: dict[int | None, dict[str, str]] = defaultdict(dict)
    for source in sources:
        users[source.robot.embodiment.id][embodiment_identity(source)] = (
            f"{source.robot.embodiment.name} ({source.name})"
        )
    for number, names in users.items():
        if len(names) > 1:
            message = f"Different embodiments share the id {number}: {listing(names.values())}."
            yield Finding(
                "warning", "colliding_ids", None, "datasets", message, "Give one another `id`, or `embodiment_id`."
            )
