"""Checks of a dataset's numbers."""

from collections.abc import Iterator, Mapping

import numpy as np

from cotrain.errors import CotrainError, DataFault, Outage, listing
from cotrain.formats.protocol import Columns
from cotrain.mixture.dataset import BoundDataset
from cotrain.progress import tracked
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS
from cotrain.recipe.mixture import Mixture
from cotrain.statistics.measuring import finite_rows
from cotrain.statistics.summary import Chunks, summarize
from cotrain.tools.check.findings import EXCLUDE, Finding

_FAR_OFF = 0.05  # of the range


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
    finite = finite_rows(dataset.robot, columns, length) if is_ordinary else np.ones(length, bool)
    spans = slice(*np.searchsorted(index.span_episodes, [episode, episode + 1]))
    for name, is_marked in marked.items():
        used = is_marked[spans].repeat(np.diff(index.span_starts[spans], append=length))
        finite &= ~used | np.isfinite(columns[name]).all(axis=1)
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
