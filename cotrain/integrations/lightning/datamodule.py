"""CotrainDataModule: the mixture, for Lightning's Trainer or for a loop of your own."""

import logging
import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, SupportsFloat, SupportsIndex

from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn

from cotrain.integrations.lightning.checkpoints import warn_about_checkpoints
from cotrain.integrations.lightning.loader import (
    LoaderShell,
    Progress,
    TrainLoader,
    TrainLoaderShell,
    fingerprint_and_place,
    most_accumulation,
)
from cotrain.loader.distributed import DistributedConfig, Ranks
from cotrain.loader.stream import CotrainStream, pins
from cotrain.loader.validation import EvaluationLoader, nothing_held_out, validation_groups
from cotrain.mixture.fine_tuning import load_recipe
from cotrain.mixture.mixture import overview
from cotrain.recipe.loading import load_mixture
from cotrain.recipe.mixture import Mixture
from cotrain.samples.collate import Batch

if TYPE_CHECKING:
    from cotrain.serving.processor import Processor

log = logging.getLogger(__name__)

EvaluationLoaders = list[EvaluationLoader | LoaderShell]

_NOT_KEYS = ("self", "recipe", "__class__")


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
        fine_tune_from: str | Path | None = None,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        batching: str | None = None,
        batches_per_epoch: int | None = None,
        passes_per_epoch: float | None = None,
        seed: int | None = None,
        num_workers: int | str | None = None,
        frame_cache_mb: float | str | None = None,
        pin_memory: bool | str | None = None,
        max_state_dim: int | None = None,
        max_action_dim: int | None = None,
        state_space: dict[str, int] | None = None,
        action_space: dict[str, int] | None = None,
        window: dict[str, Any] | None = None,
        video: dict[str, Any] | None = None,
        text: dict[str, Any] | None = None,
        extras: list[str] | None = None,
        transforms: list[Any] | None = None,
        validation: dict[str, Any] | None = None,
        statistics: dict[str, Any] | None = None,
        precomputed: dict[str, Any] | None = None,
        shared_cache: str | Path | None = None,
        on_error: dict[str, Any] | None = None,
        language_dropout_prob: float | None = None,
        always_use_default_instruction: bool | None = None,
        formalize_language: bool | None = None,
        lapa_embodiment_id: int | None = None,
        dream_embodiment_id: int | None = None,
        has_real_action_as_column: bool | None = None,
        allow_changed_resume: bool | None = None,
        sampling: dict[str, Any] | None = None,
        visit_memory_mb: float | str | None = None,
    ) -> None:
        # Spelt out, rather than **overrides, so that LightningCLI and editors can see them.
        overrides = {key: value for key, value in locals().items() if key not in _NOT_KEYS and value is not None}
        super().__init__()
        self.recipe: Mixture = load_recipe(recipe, overrides)
        self._stream: CotrainStream | None = None
        self._progress, self._has_loader = Progress(), False
        self._loaders: weakref.WeakSet[TrainLoader] = weakref.WeakSet()
        self.batch_size = vars(self).pop("batch_size", None)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Keyword arguments override top-level keys. A section such as `video` changes only the keys it names."""
        return cls(load_mixture(path, overrides).model_dump(mode="json", exclude_unset=True))

    @property
    def stream(self) -> CotrainStream:
        """The stream that this module hands to Lightning. Asking for it opens the datasets."""
        if self._stream is None:
            self._stream = CotrainStream(self.recipe, together=False)
        if not self._has_loader:  # a Trainer may have been attached since
            self._stream.configure(self._distributed())
        return self._stream

    @property
    def batch_size(self) -> int:
        """For each rank. Setting it takes effect with the next batch, as Lightning's batch-size finder needs."""
        return self.recipe.rank_batch_size(
            (self._stream.distributed if self._stream else self._distributed()).ranks.world_size
        )

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        if "recipe" not in vars(self):  # a subclass sets it before calling our __init__
            vars(self)["batch_size"] = size
        elif size not in (None, self.recipe.batch_size):
            self.recipe = load_mixture(self.recipe, {"batch_size": size})
            if self._stream:
                self._stream.configure(batch_size=size)

    def setup(self, stage: str | None = None) -> None:
        """Open the datasets. In a process group every rank must call this: rank 0 computes the statistics for all."""
        if self._stream is None:
            self._stream = CotrainStream(self.recipe, together=True)
        else:
            self._stream.synchronize()
        if stage == TrainerFn.FITTING and self.trainer and self.trainer.global_step == 0:
            # A look at the loader before `fit`, perhaps on one rank only, must not move the run's start.
            self._stream.seek(self._stream.restored_position)
            self._progress.forget()
            self._has_loader = False
            warn_about_checkpoints(self.trainer)

    def train_dataloader(
        self, *, rank: int | None = None, world_size: int | None = None
    ) -> TrainLoader | TrainLoaderShell:
        """Continues from `position`. `rank` and `world_size` are for data parallelism that no Trainer knows of."""
        stream = self.stream
        stream.configure(self._distributed(rank, world_size))
        self._has_loader = True
        self._loaders.add(loader := TrainLoader(self, stream, self._progress))
        ranks = stream.distributed.ranks
        log.info(
            "Rank %d of %d starts at position %d: global batch %d, %d workers.",
            *(ranks.rank, ranks.world_size, stream.position, loader.batch_size * ranks.world_size, loader.num_workers),
        )
        return loader if self.trainer else TrainLoaderShell(loader)

    def val_dataloader(self, *, rank: int | None = None, world_size: int | None = None) -> EvaluationLoaders:
        """One loader for each of `validation_names`."""
        distributed = self._distributed(rank, world_size)
        size = self.recipe.rank_batch_size(distributed.ranks.world_size)
        loaders = [loader.in_batches_of(size) for loader in self.stream.validation_loaders(distributed)]
        if not loaders and self.trainer and self.trainer.state.fn not in (None, TrainerFn.FITTING):
            raise nothing_held_out()
        return [loader if self.trainer else LoaderShell(loader) for loader in loaders]

    def test_dataloader(self) -> EvaluationLoaders:
        """The held-out episodes, as for validation."""
        return self.val_dataloader()

    def predict_dataloader(self) -> EvaluationLoaders:
        """The held-out episodes, as for validation."""
        return self.val_dataloader()

    @property
    def dataset_names(self) -> list[str]:
        """In the order of `dataset_index`."""
        return self.stream.dataset_names

    @property
    def validation_names(self) -> list[str]:
        """In the order of `dataloader_idx`: the datasets, or the recipe's entries, that have held-out episodes."""
        return list(validation_groups(self.stream.mixture))

    @property
    def position(self) -> int:
        """Of the next training sample: how many all ranks together have taken."""
        return self.stream.position

    def sample(self, dataset: int | str = 0, episode: int | str = 0, start: int = 0) -> Batch:
        """One window in evaluation mode, as a batch of one. `episode` is the dataset's own number, or its name."""
        return self.stream.sample(dataset, episode, start)

    def sample_at(self, positions: SupportsIndex | Iterable[SupportsIndex]) -> Batch:
        """The training samples at these positions, exactly as the run gets them."""
        return self.stream.sample_at(positions)

    def set_weights(self, weights: Mapping[str, SupportsFloat]) -> None:
        """Give datasets other weights, by name, from the next batch on. Every rank must make the same call."""
        self.stream.set_weights(weights)

    def processor(self, dataset: int | str = 0) -> "Processor":
        """For serving the robot of one dataset, chosen by its index in the mixture or by name."""
        return self.stream.processor(dataset)

    def state_dict(self) -> dict[str, Any]:
        """Where the stream stands, and every dataset's processor. Plain values, the same on every rank."""
        stream = self.stream
        samples = self.recipe.samples_per_batch(stream.distributed.ranks.world_size)
        return stream.state_dict() | {"position": self._progress.position_to_save(stream, samples, self.trainer)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue with the very next sample, on any number of ranks."""
        if self.trainer is None or self.trainer.state.fn in (None, TrainerFn.FITTING):
            self.stream.load_state_dict(state_dict)
            self._progress.forget()
            self._progress.restored = fingerprint_and_place(state_dict)
        else:
            self.stream.evaluate_with(state_dict)

    def teardown(self, stage: str | None = None) -> None:
        # A training loop of the user's own outlives a call of `trainer.validate`.
        if self._stream and (stage in (None, TrainerFn.FITTING) or not self._loaders):
            self._stream.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def __setattr__(self, name: str, value: Any) -> None:
        is_key = name in Mixture.model_fields and name != "batch_size" and "recipe" in vars(self)
        if is_key and isinstance(value, int | float | str) and value != getattr(self.recipe, name):
            log.warning("Setting `%s` on a data module has no effect. Pass %s=%r as it is made.", name, name, value)
        super().__setattr__(name, value)

    def __str__(self) -> str:
        return f"{type(self).__name__}: {overview(self.recipe, self._stream.mixture if self._stream else None)}"

    __repr__ = __str__

    def __getstate__(self) -> dict[str, Any]:
        """For strategies that spawn: each process makes its own loaders."""
        return {key: value for key, value in vars(self).items() if key != "_loaders"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _loaders=weakref.WeakSet())

    def _distributed(self, rank: int | None = None, world_size: int | None = None) -> DistributedConfig:
        if (trainer := self.trainer) is None:
            ranks = Ranks.of_process(rank, world_size)
            return DistributedConfig(ranks, pinned=pins(self.recipe))
        # The strategy's own view, in which ranks that hold parts of one model count as one.
        shards = trainer.distributed_sampler_kwargs or {}
        rank = shards.get("rank", 0) if rank is None else rank
        ranks = Ranks(rank, world_size or shards.get("num_replicas", 1), trainer.num_devices)
        pinned = pins(self.recipe, on_cuda=trainer.strategy.root_device.type == "cuda")
        return DistributedConfig(ranks, most_accumulation(trainer), pinned)
