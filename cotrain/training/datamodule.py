"""CotrainDataModule: the mixture, for Lightning's Trainer or for a loop of your own."""

import logging
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, SupportsIndex

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from cotrain.errors import CotrainError
from cotrain.loading.corpus import Corpus
from cotrain.loading.cursor import Cursor, check_ranks_agree, differences
from cotrain.loading.dataset import collator_for, empty_canvas, lone_sample
from cotrain.loading.excerpts import Excerpt
from cotrain.loading.faults import FaultLog
from cotrain.loading.loaders import EvaluationLoader, Tally, TrainLoader
from cotrain.loading.overview import as_text, corpus_rows, recipe_rows
from cotrain.loading.ranks import Ranks, on_first_rank
from cotrain.loading.samples import window_sample
from cotrain.recipe.loading import load_mixture
from cotrain.recipe.mixture import Mixture
from cotrain.serving.processor import Processor
from cotrain.serving.saved import pack_text
from cotrain.training.checkpoints import unfinished_batches, warn_about_checkpoints, watch_trainer
from cotrain.transforms.collator import Batch, CotrainCollator

log = logging.getLogger(__name__)


@dataclass
class Opened:
    """What set-up makes."""

    corpus: Corpus
    collator: CotrainCollator
    cursor: Cursor
    faults: FaultLog
    tally: Tally


class CotrainDataModule(LightningDataModule):
    """Batches from a mixture of datasets. Every argument after `recipe` overrides the recipe key of its name.

    Args:
        recipe: A recipe file, a dataset folder, hf://owner/name, or the recipe's keys.
    """

    def __init__(
        self,
        recipe: str | Path | dict[str, Any] | None = None,
        *,
        datasets: list[Any] | None = None,
        size_temperature: float | None = None,
        tokenizer: str | Path | None = None,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        batches_per_epoch: int | None = None,
        seed: int | None = None,
        num_workers: int | str | None = None,
        visit_memory_mb: float | None = None,
        pin_memory: bool | str | None = None,
        max_state_dim: int | None = None,
        max_action_dim: int | None = None,
        window: dict[str, Any] | None = None,
        video: dict[str, Any] | None = None,
        sampling: dict[str, Any] | None = None,
        validation: dict[str, Any] | None = None,
        statistics: dict[str, Any] | None = None,
        on_error: dict[str, Any] | None = None,
        language_dropout_prob: float | None = None,
        always_use_default_instruction: bool | None = None,
        formalize_language: bool | None = None,
        lapa_embodiment_id: int | None = None,
        dream_embodiment_id: int | None = None,
        has_real_action_as_column: bool | None = None,
        allow_changed_resume: bool | None = None,
    ) -> None:
        # Spelt out, rather than **overrides, so that LightningCLI and editors can see them.
        overrides = {key: value for key, value in locals().items() if key in Mixture.model_fields and value is not None}
        super().__init__()
        self.recipe: Mixture = load_mixture(recipe, overrides)
        self._opened: Opened | None = None
        self._loaders: weakref.WeakSet[TrainLoader | EvaluationLoader] = weakref.WeakSet()

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Keyword arguments override top-level keys. A section such as `video` changes only the keys it names."""
        return cls(load_mixture(path, overrides).model_dump(mode="json", exclude_unset=True))

    def setup(self, stage: str | None = None) -> None:
        """Open the datasets. In a process group every rank must call this: rank 0 computes the statistics for all."""
        opened = self._open(together=True)
        check_ranks_agree(opened.cursor.fingerprint)
        if stage == TrainerFn.FITTING and self.trainer and self.trainer.global_step == 0:
            # A look at the loader before `fit`, perhaps on one rank only, must not move the run's start.
            opened.cursor.rewind()
            warn_about_checkpoints(self.trainer)

    def train_dataloader(self, *, rank: int | None = None, world_size: int | None = None) -> TrainLoader:
        """Continues from `position`. `rank` and `world_size` are for data parallelism that no Trainer knows of."""
        opened, ranks = self._open(), self._ranks(rank, world_size)
        cursor = self._cursor(ranks)
        loader = TrainLoader(
            opened.corpus,
            opened.collator,
            opened.faults,
            ranks,
            pinned=self._pins(),
            cursor=cursor,
            tally=opened.tally,
            unfinished_batches=lambda: unfinished_batches(self.trainer),
            watch_trainer=self._watch_trainer,
        )
        self._loaders.add(loader)
        log.info(
            "Rank %d of %d starts at position %d: global batch %d, %d lanes, %d threads.",
            *(
                ranks.rank,
                ranks.world_size,
                cursor.position,
                cursor.global_batch_size,
                cursor.lanes,
                loader.num_workers,
            ),
        )
        return loader

    def val_dataloader(self, *, rank: int | None = None, world_size: int | None = None) -> list[EvaluationLoader]:
        """One loader for each dataset that has held-out episodes."""
        opened, ranks = self._open(), self._ranks(rank, world_size)
        loaders = [
            EvaluationLoader(opened.corpus, opened.collator, opened.faults, ranks, pinned=self._pins(), dataset=place)
            for place, source in enumerate(opened.corpus.sources)
            if source.validation.count
        ]
        if not loaders and self.trainer and self.trainer.state.fn not in (None, TrainerFn.FITTING):
            raise CotrainError("No episode is held out to evaluate. Set validation.fraction, or `validation_episodes`.")
        self._loaders.update(loaders)
        return loaders

    def test_dataloader(self) -> list[EvaluationLoader]:
        """The held-out episodes, as for validation."""
        return self.val_dataloader()

    def predict_dataloader(self) -> list[EvaluationLoader]:
        """The held-out episodes, as for validation."""
        return self.val_dataloader()

    @property
    def dataset_names(self) -> list[str]:
        """In the order of `dataset_index`."""
        return [source.name for source in self._open().corpus.sources]

    @property
    def position(self) -> int:
        """Of the next training sample: how many all ranks together have taken."""
        return self._open().cursor.position

    def sample(self, dataset: int | str = 0, episode: int = 0, start: int = 0) -> Batch:
        """One window in evaluation mode, as a batch of one. `episode` is the dataset's own number."""
        opened = self._open()
        place = opened.corpus.place_of(dataset)
        source = opened.corpus.sources[place]
        excerpt = Excerpt(source, source.episode_numbered(episode))
        if not 0 <= start < (length := source.reader.index.lengths[excerpt.episode]):
            raise CotrainError(
                f"{source.name}: episode {episode} has {length} rows. Choose a start below that, not {start}."
            )
        built = window_sample(opened.corpus, place, excerpt, int(start), empty_canvas(self.recipe))
        if built.sample is None:
            raise CotrainError(f"{source.name}, episode {episode}: {built.incidents[-1].message}")
        opened.faults.record(built.incidents)
        return opened.collator([built.sample])

    def sample_at(self, positions: SupportsIndex | Iterable[SupportsIndex]) -> Batch:
        """The training samples at these positions, exactly as a run with the same lanes got them."""
        opened = self._open()
        listed = positions if hasattr(positions, "shape") or not isinstance(positions, Iterable) else list(positions)
        wanted = torch.as_tensor(listed).reshape(-1).tolist()
        if not wanted or not all(type(position) is int and position >= 0 for position in wanted):
            raise CotrainError(f"Positions are whole numbers from 0, not {wanted}. Take them from a training batch.")
        plan, faults = opened.corpus.plan(self._cursor().lanes), FaultLog(opened.corpus)
        return opened.collator([lone_sample(opened.corpus, plan, position, faults) for position in wanted])

    def processor(self, dataset: int | str = 0) -> Processor:
        """For serving the robot of one dataset, chosen by its place in the mixture or by name."""
        opened = self._open()
        return Processor(opened.corpus.saved_processor(opened.corpus.place_of(dataset)), opened.collator.tokenizer)

    def state_dict(self) -> dict[str, Any]:
        """The place in the stream, and every dataset's processor. Plain values, the same on every rank."""
        opened = self._open()
        processors = {
            name: opened.corpus.saved_processor(place).model_dump(mode="json")
            for place, name in enumerate(self.dataset_names)
        }
        state = self._cursor().state_dict(lambda: unfinished_batches(self.trainer))
        return state | {"processors": processors, "tokenizer": pack_text(opened.collator.tokenizer.definition)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue with the very next sample, on any number of ranks."""
        cursor = self._open().cursor
        if self.trainer is None or self.trainer.state.fn in (None, TrainerFn.FITTING):
            cursor.load_state_dict(state_dict)
        elif changes := differences(state_dict.get("fingerprint", {}), cursor.fingerprint):
            log.warning("Evaluating with other data or settings than the checkpoint's (then -> now):%s", changes)

    def teardown(self, stage: str | None = None) -> None:
        for loader in list(self._loaders):
            # A training loop of the user's own outlives a call of `trainer.validate`.
            if stage in (None, TrainerFn.FITTING) or isinstance(loader, EvaluationLoader):
                loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def __str__(self) -> str:
        window, video = self.recipe.window, self.recipe.video
        rows = corpus_rows(self._opened.corpus) if self._opened else recipe_rows(self.recipe)
        shape = f"{window.frames} frames of {video.height}x{video.width} and {window.steps} actions a sample"
        return f"{type(self).__name__}: {shape}\n{as_text(rows)}"

    __repr__ = __str__

    def __getstate__(self) -> dict[str, Any]:
        """For strategies that spawn: loaders hold locks, and each process makes its own."""
        return {key: value for key, value in vars(self).items() if key != "_loaders"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _loaders=weakref.WeakSet())

    def _open(self, *, together: bool = False) -> Opened:
        if self._opened is None:
            corpus = Corpus.open(self.recipe, on_first_rank) if together else Corpus.open(self.recipe)
            corpus.probe_cameras()
            collator = collator_for(self.recipe)
            self._opened = Opened(corpus, collator, Cursor(corpus, collator.tokenizer), FaultLog(corpus), Tally())
        elif together:
            on_first_rank(lambda: self._open().corpus.statistics)  # other ranks may not have opened yet, and would wait
        return self._opened

    def _cursor(self, ranks: Ranks | None = None) -> Cursor:
        """Knowing the global batch, from which `lanes: auto` follows."""
        cursor = self._open().cursor
        if ranks or not cursor.global_batch_size:
            world_size = (ranks or self._ranks()).world_size
            cursor.global_batch_size = self.recipe.rank_batch_size(world_size) * world_size
        return cursor

    def _ranks(self, rank: int | None = None, world_size: int | None = None) -> Ranks:
        found = Ranks.of_process()
        if self.trainer is not None:
            # The strategy's own view, in which ranks that hold parts of one model count as one.
            shards = self.trainer.distributed_sampler_kwargs or {}
            found = Ranks(shards.get("rank", 0), shards.get("num_replicas", 1), self.trainer.num_devices)
        if rank is None and world_size is None:
            return found
        rank = found.rank if rank is None else rank
        return replace(found, rank=rank, world_size=world_size or found.world_size, is_assumed=False)

    def _watch_trainer(self) -> Callable[[], bool] | None:
        """Called before each training batch, by when Lightning has loaded all that it will."""
        if self.trainer and self.trainer.ckpt_path and self.trainer.global_step and not self.position:
            log.warning(
                "%s has no state for %s, so training resumes at step %d but the stream starts again at position 0. "
                "If the data module's class was renamed, give it its old name.",
                *(self.trainer.ckpt_path, type(self).__qualname__, self.trainer.global_step),
            )
        return watch_trainer(self.trainer)

    def _pins(self) -> bool:
        if self.recipe.pin_memory is True and not torch.cuda.is_available():
            raise CotrainError("`pin_memory: true` needs CUDA, which is not available. Set it to auto.")
        if self.recipe.pin_memory != "auto":
            return self.recipe.pin_memory
        return self.trainer.strategy.root_device.type == "cuda" if self.trainer else torch.cuda.is_available()


def opened_by(trainer: Trainer, asker: str) -> Opened:
    """What the Trainer's data module has set up, for this package's callbacks."""
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, CotrainDataModule):
        raise CotrainError(f"{asker} needs the data module. Call trainer.fit(model, datamodule=data).")
    return data._open()
