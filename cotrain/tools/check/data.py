"""Checks of a dataset's numbers and instructions, and of what the normaliser makes of them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cotrain.errors import CotrainError, DataFault, Outage, listing
from cotrain.formats.base import Columns
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.diagnostics import Mismatch, dimension_labels, mismatches, own_mismatches
from cotrain.mixture.statistics import codec_of, covering_rare_values, measurable, pinned_file, statistics_of
from cotrain.progress import tracked
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS
from cotrain.recipe.mixture import Mixture
from cotrain.statistics.compute import measure
from cotrain.statistics.summary import Chunks, summarize
from cotrain.steps.columns import episode_parts, finite_rows
from cotrain.steps.normalize import Statistics, dimension_modes
from cotrain.steps.space import KINDS, Kind
from cotrain.text.instructions import Instruction, cleaned
from cotrain.text.prompts import Prompt, template_of
from cotrain.text.tokenizer import Tokenizer
from cotrain.tools.check.findings import EXCLUDE, Finding, Severity
from cotrain.tools.distributions import MOST_EPISODES, MUCH_CLAMPED, Distribution, distributions

_FAR_OFF = 0.05  # of the range

_RARE = 100  # times as far from the least to the most as from q01 to q99
_SQUEEZED = 0.2  # of [-1, 1], a tenth


def check_tables(dataset: BoundDataset) -> Iterator[Finding]:
    index, schema = dataset.index, dataset.schema
    wanted = [*dataset.robot.column_widths, *dataset.pseudo_action_columns, *({"timestamp"} & schema.columns.keys())]
    episodes = np.flatnonzero(index.lengths)
    ordinary = set(index.span_episodes[dataset.ordinary_spans].tolist())
    marked = {
        name: dataset.marked_spans(kind) for kind, name in PSEUDO_ACTION_COLUMNS.items() if name in schema.columns
    }
    drifts: dict[int, float] = {}
    read = dataset.reader.whole_episodes(episodes, list(dict.fromkeys(wanted)))
    for episode, columns in tracked(read, f"Tables of {dataset.name}", len(episodes)):
        if isinstance(columns, DataFault):
            yield Finding.of_fault(dataset, episode, "error", "bad_table", columns)
            continue
        length = int(index.lengths[episode])
        yield from _check_values(dataset, episode, columns, marked, is_ordinary=episode in ordinary)
        if "timestamp" in columns:
            seconds = _in_seconds(columns["timestamp"][:, 0], schema.fps)
            with np.errstate(invalid="ignore"):
                drift = np.fmax.reduce(np.abs(seconds - seconds[0] - np.arange(length) / schema.fps))
            if drift > 0.5 / schema.fps:
                drifts[episode] = float(drift)
    if drifts:
        message = f"Timestamps stray up to {max(drifts.values()):.2f} s from row / fps ({schema.fps:g})."
        fix = "Nothing is needed, as rows and frames are matched by order. If the real rate is another, fix `fps`."
        yield Finding.about(dataset, drifts, "warning", "clock_drift", message, fix)


def _in_seconds(times: np.ndarray, fps: float) -> np.ndarray:
    """Recorders also count in milliseconds, microseconds or nanoseconds."""
    with np.errstate(invalid="ignore"):
        ticks_a_second = np.median(np.diff(times)) * fps if len(times) > 1 else 1
    return times / next((unit for unit in (1e9, 1e6, 1e3) if ticks_a_second > unit / 30), 1)


def _check_values(
    dataset: BoundDataset, episode: int, columns: Columns, marked: Mapping[str, np.ndarray], *, is_ordinary: bool
) -> Iterator[Finding]:
    """`marked` holds, by column of pseudo-actions, bool [S]: the spans whose samples take their action from it."""
    index = dataset.index
    file, length = dataset.reader.table_file(episode), int(index.lengths[episode])
    finite = np.ones(length, bool)
    if is_ordinary and dataset.robot.column_widths:
        finite = finite_rows(dataset.robot, episode_parts(dataset.robot, columns, dataset.shape.rows_per_step), length)
    spans = slice(*np.searchsorted(index.span_episodes, [episode, episode + 1]))
    for name, is_marked in marked.items():
        used = is_marked[spans].repeat(np.diff(index.span_starts[spans], append=length))
        finite &= ~used | np.isfinite(columns[name]).all(axis=1) | dataset.schema.columns[name].is_sparse
        if name == PSEUDO_ACTION_COLUMNS["lapa"] and (np.abs(columns[name][used]) > 1).any():
            message = f"{file}: {name} has values outside [-1, 1]."
            yield Finding.about(dataset, [episode], "error", "latent_action", message, "Normalise them.")
    if not finite.all():
        message = f"{file}: NaN or infinity in row(s) {listing(np.flatnonzero(~finite), 6)}."
        yield Finding.about(dataset, [episode], "error", "not_finite", message, EXCLUDE)


def check_windows(dataset: BoundDataset) -> Iterator[Finding]:
    index, shape = dataset.index, dataset.shape
    episodes, short = index.span_episodes, shape.start_ends(index) <= index.span_starts
    short &= index.is_readable[episodes]  # the others are reported for what they are
    if short.any():
        message = (
            f"{short.sum()} of {len(short)} episodes or instruction spans are too short for a window of "
            f"{shape.offsets[-1] + 1} rows, and are {shape.short_treatment}."
        )
        yield Finding.about(
            dataset, episodes[short], "warning", "short_episodes", message, "Lower window.blocks for whole windows."
        )


def check_stored_quantiles(dataset: BoundDataset, recipe: Mixture) -> Iterator[Finding]:
    try:
        stored = {
            name: ends
            for name, ends in dataset.reader.format.stored_quantiles().items()
            if name in dataset.robot.column_widths
        }
    except Outage:
        raise
    except CotrainError as error:
        yield Finding.of_error(error, "stored_quantiles", dataset.name, dataset.entry.path, "warning")
        return

    def read(*_: object) -> Chunks:
        for _episode, columns in dataset.reader.whole_episodes(np.flatnonzero(dataset.index.lengths), list(stored)):
            for name, values in {}.items() if isinstance(columns, DataFault) else columns.items():
                yield name, values[np.isfinite(values).all(axis=1)]

    for name, true in (summarize(read, [1], recipe.statistics.memory_mb * 2**20)[0] if stored else {}).items():
        span = true["q99"] - true["q01"]
        moves = span > 1e-6
        errors = np.abs(np.array(stored[name]) - [true["q01"], true["q99"]]).max(axis=0)[moves] / span[moves]
        if not (errors <= _FAR_OFF).all():
            message = f"The stored q01 and q99 of {name!r} are off by up to {errors.max():.0%} of the true range."
            fix = "Nothing is needed: cotrain computes its own. Do not use the stored ones elsewhere."
            yield Finding.about(dataset, [], "warning", "stored_quantiles", message, fix)


def check_instructions(dataset: BoundDataset, recipe: Mixture, tokenizer: Tokenizer | None) -> Iterator[Finding]:
    index, embodiment = dataset.index, dataset.robot.embodiment

    def where(spans: np.ndarray, severity: Severity, code: str, message: str, fix: str) -> Iterator[Finding]:
        episodes = set(index.span_episodes[spans].tolist()) - index.faults.keys()
        if episodes:
            yield Finding.about(dataset, episodes, severity, code, message, fix)

    def is_cut(usable: list[Instruction]) -> bool:
        prompts = (
            Prompt(template_of(embodiment), cleaned(one.text or "", recipe.formalize_language, recipe.text.lowercase))
            for one in usable
        )
        return tokenizer is not None and any(tokenizer.count(prompt) > recipe.text.length for prompt in prompts)

    yield from where(
        dataset.spans_where(lambda usable: not any(one.text for one in usable)),
        "warning",
        "placeholder_instructions",
        "The instruction is empty or a placeholder, so the default one is used.",
        "Write instructions, or name another source under `instructions` in the embodiment.",
    )
    yield from where(
        dataset.spans_where(is_cut),
        "warning",
        "cut_prompts",
        f"The prompt is over {recipe.text.length} tokens, so the instruction is cut.",
        "Shorten it.",
    )
    yield from where(
        dataset.marked_spans(*PSEUDO_ACTION_COLUMNS),
        "error",
        "latent_action",
        "Marked as both LAPA and DREAM.",
        "Keep one marker.",
    )
    flat_width = dataset.shape.window.steps * recipe.max_action_dim
    for kind, name in PSEUDO_ACTION_COLUMNS.items():
        column = dataset.schema.columns.get(name)
        if kind == "dream" and dataset.borrows_statistics:
            continue
        if column is None or recipe.max_action_dim < column.width != flat_width:
            found = f"{column.width} wide" if column else "missing"
            message = f"Marked as {kind.upper()}, but the column {name!r} is {found}."
            fix = (
                f"Give it {flat_width} numbers for the whole window, or at most {recipe.max_action_dim} for each step."
            )
            yield from where(dataset.marked_spans(kind), "error", "latent_action", message, fix)


def check_statistics(group: Sequence[BoundDataset], recipe: Mixture) -> tuple[list[Finding], dict[str, float]]:
    """For datasets that share statistics. With the share of each one's values that normalising clamps."""
    first, (statistics, notes) = group[0], statistics_of(group, recipe)
    findings = check_pooling(group, recipe)
    findings += _findings([one for dataset in group for one in own_mismatches(dataset)], recipe)
    if pinned := pinned_file(first, recipe):  # the notes on computed ones have findings of their own
        statistics = covering_rare_values([(first, statistics)], recipe)[first.name]
        fix = "Nothing is needed, if that is as meant."
        findings += [Finding.about(first, [], "warning", "pinned_statistics", note, fix) for note in notes]
    clamped_shares = {}
    for dataset in group:
        if not (spread := distributions(dataset, codec_of(dataset, statistics, recipe))):
            continue
        own, _ = measure(measurable([dataset]), recipe.statistics)
        for kind in filter(dataset.chain.output.__getitem__, KINDS):
            findings += _still_dimensions(dataset, kind, own, statistics)
        findings += _ranges(dataset, spread, is_pinned=bool(pinned))
        clamped_shares[dataset.name] = sum(one.clamped for one in spread) / len(spread)
    return findings, clamped_shares


def check_pooling(group: Sequence[BoundDataset], recipe: Mixture) -> list[Finding]:
    """For datasets that are normalised with the same numbers."""
    return _findings(list(mismatches(group, MOST_EPISODES)), recipe)


def _findings(found: Sequence[Mismatch], recipe: Mixture) -> list[Finding]:
    severity: Severity = "warning" if recipe.statistics.allow_mismatch else "error"
    return [
        Finding(severity if one.is_fault else "warning", one.code, None, "datasets", one.message, one.fix)
        for one in found
    ]


def _still_dimensions(dataset: BoundDataset, kind: Kind, own: Statistics, used: Statistics) -> Iterator[Finding]:
    space = dataset.chain.output
    labels, real = np.array(dimension_labels(dataset, kind)), np.array([one.real for one in space.dimensions(kind)])
    extent = _extent(dataset, kind, own, "min", "max")
    if len(constant := labels[real & (extent == 0)]):
        message = f"{len(constant)} {kind} dimension(s) never change: {listing(constant, 8)}."
        yield Finding.about(dataset, [], "warning", "constant_dimensions", message, "Leave them out of the parts.")

    modes = np.concatenate(list(dimension_modes(space, dataset.robot.embodiment.normalize)[kind].values()))
    moves = real & (extent > 0) & np.array([one.bounds is None for one in space.dimensions(kind)])
    unmoved = _extent(dataset, kind, used, "min", "max") == 0
    if len(new := labels[moves & unmoved & ~np.isin(modes, ["none", "binary"])]):
        message = f"These {kind} dimensions move, but are constant in the pinned statistics: {listing(new, 8)}."
        message += " They get the range of this data." if kind == "action" else " The model may not see them move."
        fix = "To compute statistics for this dataset, give it `statistics: false`."
        yield Finding.about(dataset, [], "warning", "constant_in_statistics", message, fix)
    is_rare = _extent(dataset, kind, used, "q01", "q99") * _RARE < extent
    if len(rare := labels[moves & ~unmoved & is_rare & np.isin(modes, ["q99", "q01_q99"])]):
        message = (
            f"These {kind} dimensions reach over {_RARE} times as far as from their q01 to their q99, so quantiles "
            f"scale them badly: {listing(rare, 8)}."
        )
        fix = "If they move rarely, normalise them with min_max. If those rows are glitches, nothing is needed."
        yield Finding.about(dataset, [], "warning", "rare_values", message, fix)


def _extent(dataset: BoundDataset, kind: Kind, statistics: Statistics, low: str, high: str) -> np.ndarray:
    """float64 [width]: from one statistic to another, over all steps of a block; NaN where they are not given."""
    extents = []
    for name, part in dataset.chain.output[kind].items():
        given = statistics[kind].get(name, {})
        lows, highs = (np.atleast_2d(given.get(key, np.nan)) for key in (low, high))
        fits = lows.shape[1] == highs.shape[1] == part.width
        with np.errstate(over="ignore"):
            extents.append(highs.max(axis=0) - lows.min(axis=0) if fits else np.full(part.width, np.nan))
    return np.concatenate(extents)


def _ranges(dataset: BoundDataset, spread: list[Distribution], *, is_pinned: bool) -> Iterator[Finding]:
    own = "`statistics: false`" if is_pinned else "statistics.share: dataset"
    if clamped := [f"{one.kind} {one.label} ({one.clamped:.0%})" for one in spread if one.clamped > MUCH_CLAMPED]:
        message = f"Normalising clamps over {MUCH_CLAMPED:.0%} of the values of: {listing(clamped, 8)}."
        fix = f"Use min_max for those parts, or statistics of this dataset's own ({own})."
        yield Finding.about(dataset, [], "warning", "clamped", message, fix)
    actions = [one for one in spread if one.kind == "action"]
    if wide := [one.label for one in actions if not one.is_bounded and np.abs(one.values).max() > 1.001]:
        message = f"Normalised actions leave [-1, 1], which DreamZero's model asserts against: {listing(wide, 8)}."
        yield Finding.about(
            dataset, [], "warning", "action_range", message, "For that model, normalise with q99 or min_max."
        )
    moving = [one for one in actions if one.is_bounded and np.ptp(one.values) > 0]
    if is_pinned and len(narrow := [one.label for one in moving if np.ptp(one.values) < _SQUEEZED]) > len(moving) / 2:
        message = f"Under the pinned statistics, these actions fill less than a tenth of [-1, 1]: {listing(narrow, 8)}."
        fix = f"Check that they are in the same units and steps, or compute statistics of this dataset's own ({own})."
        yield Finding.about(dataset, [], "warning", "squeezed", message, fix)
