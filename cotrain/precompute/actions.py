"""Label clips with an inverse-dynamics or latent-action model, and write the labels as annotations."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from cotrain.errors import CotrainError, DataFault
from cotrain.formats.annotations import EPISODE_NAME, RATE_KEY, ROW, table_in
from cotrain.loader.distributed import on_first_rank
from cotrain.loader.metrics import FaultLog
from cotrain.loader.pool import Pool
from cotrain.loader.prefetch import pool_for
from cotrain.loader.sample import SampleLoader
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.fine_tuning import load_recipe
from cotrain.precompute.encoders import Encoder
from cotrain.precompute.run import Entries, Rendered, Run, Summary, ranks_together, rendered, size_of
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS, Embodiment, Normalization
from cotrain.recipe.loading import MixtureLike, path_or_address
from cotrain.recipe.mixture import DatasetEntry, Mixture, StatisticsSettings, Validation
from cotrain.storage.addresses import split, write_file
from cotrain.stores.latents import check_picture_settings, dataset_facts, recipe_facts
from cotrain.stores.staleness import record_name, records_file
from cotrain.stores.store import Store, Tensors

_UNNAMED = "action"  # the column of a model that returns a bare tensor


def precompute_actions(
    recipe: MixtureLike,
    model: str | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    batch_size: int = 8,
    device: str | torch.device | None = None,
    dry_run: bool = False,
) -> Summary:
    """Label the episodes that a folder of annotations lacks. In a process group, every rank must call this.

    The datasets are those that list `output` under their `annotations`, or with none all of the recipe's.

    Args:
        model: module:callable. It takes the device, and returns a function from uint8 windows [B, T, H, W, 3] to an
            action for each step [B, A, width], or to a dict of such columns. By default the one that made the folder.
        batch_size: Windows that are labelled at once. The rest are as for `precompute_text`.
    """
    if not output:
        raise CotrainError("No folder is named.", "Give -o FOLDER.")
    if model and ":" not in model:
        raise CotrainError(f"The model {model!r} is not module:callable.", "Name a function that takes the device.")
    loaded, folder = load_recipe(recipe), path_or_address(os.fspath(output), Path.cwd())
    entries = [entry for entry in loaded.datasets if _listed(entry, folder)] or list(loaded.datasets)
    with ranks_together():
        run = Run("actions", _pictures_alone(loaded, entries), folder, device)
        labeller, store = run.open(model or "", None, recipe_facts(loaded))
        datasets = run.mixture.datasets
        facts = {dataset.name: dataset_facts(dataset) for dataset in datasets}
        store.manifest = store.manifest.with_changes(datasets=facts | store.manifest.datasets)
        check_picture_settings(store, run.mixture)
        readable = [np.flatnonzero(dataset.index.lengths * dataset.index.is_readable) for dataset in datasets]
        keys, records = zip(
            *(run.video_keys(store, *pair) for pair in zip(datasets, readable, strict=True)), strict=True
        )
        episodes = {
            int(keys[number][episode]): (number, episode)
            for number, own in enumerate(readable)
            for episode in own.tolist()
        }
        is_stored = store.index.holds_sound(np.fromiter(episodes, np.int64))
        stored, new = ([key for key, has in zip(episodes, is_stored, strict=True) if has == side] for side in (1, 0))

        def labelled(chosen: Sequence[int], pool: Pool) -> Iterator[Entries]:
            return _labelled(run, labeller, pool, {key: episodes[key] for key in chosen}, batch_size)

        [[(key, trial)]] = labelled([*stored, *new][:1], Pool(SampleLoader(run.mixture), workers=0, time_limit_s=0))
        run.check_same_output(store, key, trial)
        summary = Summary(run.storage.location, len(episodes), len(new), 2 * len(new) * size_of(trial))
        run.announce(summary, "episodes")
        if dry_run:
            return summary
        own = new[run.ranks.rank :: run.ranks.world_size]
        with closing(pool_for(SampleLoader(run.mixture), run.ranks, [0.0] * len(datasets))) as pool:
            run.write(store, summary, {}, labelled(own, pool), len(own))

        def export() -> None:
            whole = Store(run.storage, store.manifest)
            for dataset, its_keys, its_episodes, its_records in zip(datasets, keys, readable, records, strict=True):
                instance = _instance(entries[dataset.entry.group])
                table = _table(whole, dataset, its_keys, its_episodes, "lapa" if instance == "lapa" else None)
                # The records go last, since they vouch for the table.
                files = {
                    split(table_in(folder, dataset.name))[1]: table,
                    record_name(dataset): records_file(its_records),
                }
                for name, content in files.items():
                    write_file(folder, name, content, run.storage.retry_seconds)

        on_first_rank(export)
        return summary


def _listed(entry: DatasetEntry, folder: str) -> bool:
    return any(isinstance(item, str) and _is_same(item, folder) for item in entry.annotations)


def _is_same(path: str, other: str) -> bool:
    return os.path.normpath(path) == os.path.normpath(other)


def _instance(entry: DatasetEntry) -> str:
    return entry.instance or getattr(entry.embodiment, "instance", "ordinary")


def _pictures_alone(recipe: Mixture, entries: Sequence[DatasetEntry]) -> Mixture:
    """Without all that would need the labels, which may not be there yet."""

    def bare(entry: DatasetEntry) -> DatasetEntry:
        robot = entry.embodiment if isinstance(entry.embodiment, Embodiment) else Embodiment()
        embodiment = robot.with_changes(state=(), action=(), steps=(), normalize=Normalization(), instructions=())
        needless = ("annotations", "keep_ranges", "where_rows", "skip_idle", "balance", "extra_columns", "statistics")
        defaults = DatasetEntry(path=entry.path)
        changes = {
            key: getattr(defaults, key) for key in (*needless, "weight", "schedule", "embodiment_id", "video", "window")
        }
        changes |= {"validation_episodes": (), "resample_deltas": True}
        return entry.with_changes(embodiment=embodiment, instance="cotrain", **changes)

    if recipe.window.offsets:
        raise CotrainError("Labelling takes whole windows.", "Remove `window.offsets` for this command.")
    window = recipe.window.with_changes(history=(), goal=None, short="pad")
    return recipe.with_changes(
        datasets=tuple(map(bare, entries)),
        window=window,
        batching="mixed",
        extras=(),
        transforms=(),
        statistics=StatisticsSettings(),
        validation=Validation(),
        fine_tune_from=None,
    )


def _labelled_rows(dataset: BoundDataset, episode: int, start: int) -> np.ndarray:
    """int64: the rows of a window's steps that lie before its last real frame."""
    rows, stride = dataset.window_rows(episode, start), dataset.shape.window.frame_stride
    return rows.steps[: stride * (int(rows.real_steps[::stride].sum()) - 1)]


def _starts(dataset: BoundDataset, episode: int) -> list[int]:
    """Of windows that together give every row that can have a label one."""
    is_open, starts = np.ones(dataset.index.lengths[episode], bool), []
    for row in range(len(is_open)):
        if is_open[row] and len(rows := _labelled_rows(dataset, episode, row)):
            is_open[rows] = False
            starts.append(row)
    return starts or [0]


def _labelled(
    run: Run, labeller: Encoder, pool: Pool, episodes: Mapping[int, tuple[int, int]], batch_size: int
) -> Iterator[Entries]:
    """One entry for each episode: float32 [rows, width] by column, or nothing if its video is bad."""
    datasets, faults = run.mixture.datasets, FaultLog(run.mixture)

    def batches() -> Iterator[np.ndarray]:
        waiting: list[tuple[int, ...]] = []
        for key, (number, episode) in episodes.items():
            waiting += [(number, episode, start, 0, key) for start in _starts(datasets[number], episode)]
            while len(waiting) >= batch_size:
                yield np.array(waiting[:batch_size], np.int64)
                del waiting[:batch_size]
        if waiting:
            yield np.array(waiting, np.int64)

    answers = (one for batch in rendered(run.mixture, pool, batches()) for one in _answers(run, labeller, batch))
    for key, windows in groupby(answers, lambda answer: answer[0]):
        (number, episode), found = episodes[key], [(start, answer) for _, start, answer in windows]
        dataset, columns = datasets[number], dict[str, torch.Tensor]()
        for start, answer in reversed(found):  # so that a row keeps the label of its first window
            if isinstance(answer, DataFault):
                faults.lose(answer.about(dataset=dataset.name, episode=int(dataset.index.ids[episode])))
                columns = {}
                break
            rows = torch.from_numpy(_labelled_rows(dataset, episode, start))
            for name, values in answer.items():
                empty = torch.full((int(dataset.index.lengths[episode]), values.shape[1]), torch.nan)
                columns.setdefault(name, empty)[rows] = values[: len(rows)]
        yield [(key, columns)]


@torch.no_grad()
def _answers(run: Run, labeller: Encoder, batch: Rendered) -> Iterator[tuple[int, int, Tensors | DataFault]]:
    """Each window's episode's key, its start, and its labels [A, width]."""
    output: Any = labeller.encode(torch.from_numpy(batch.images).to(run.device))
    columns = output if isinstance(output, Mapping) else {_UNNAMED: output}
    leading = (len(batch.windows), run.mixture.recipe.window.steps)
    for name, values in columns.items():
        if not isinstance(values, torch.Tensor) or values.ndim != 3 or values.shape[:2] != leading:
            cause = f"model {labeller.identity.name}: returned {getattr(values, 'shape', type(values))} as {name!r}."
            raise CotrainError(cause, f"Return a tensor [{leading[0]}, {leading[1]}, width], or a dict of them.")
    for row, ((_, _, start, _, key), result) in enumerate(zip(batch.windows.tolist(), batch.results, strict=True)):
        labels = {name: values[row].float().cpu() for name, values in columns.items()}
        yield key, start, result if isinstance(result, DataFault) else labels


def _table(store: Store, dataset: BoundDataset, keys: np.ndarray, episodes: np.ndarray, kind: str | None) -> bytes:
    """A parquet file of the dataset's labels. `kind` of pseudo-action names the column of a bare tensor."""
    found: dict[str, list] = {EPISODE_NAME: [], ROW: []}
    for episode, label in zip(episodes.tolist(), dataset.episode_labels(dataset.index.ids[episodes]), strict=True):
        if columns := store.read(int(keys[episode])):
            shown = dataset.reader.format.recorded_rows(
                int(dataset.index.ids[episode]), len(next(iter(columns.values())))
            )
            recorded, rows = np.unique(shown.shown, return_index=True)
            found[EPISODE_NAME].append(pa.repeat(str(label), len(rows)))
            found[ROW].append(pa.array(recorded))
            for name, values in columns.items():
                lists = pa.FixedSizeListArray.from_arrays(values.numpy()[rows].ravel(), values.shape[1])
                found.setdefault(PSEUDO_ACTION_COLUMNS[kind] if kind and name == _UNNAMED else name, []).append(lists)
    if not found[ROW]:
        raise CotrainError(
            "none of its episodes could be labelled.", "Run `cotrain check` on it.", file=dataset.entry.path
        )
    metadata = {RATE_KEY: repr(float(dataset.robot.steps_per_second))}
    table = pa.table({name: pa.chunked_array(chunks) for name, chunks in found.items()}, metadata=metadata)
    pq.write_table(table, content := io.BytesIO(), row_group_size=16_384)
    return content.getvalue()
