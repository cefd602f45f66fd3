"""CotrainTrainer: `transformers.Trainer` on a recipe's stream, and a callback for the stock one."""

import inspect
import json
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, get_last_checkpoint

from cotrain.artifacts.checkpoint import state_in
from cotrain.artifacts.state import STATE_FILE
from cotrain.errors import CotrainError
from cotrain.integrations.monitoring import Meter
from cotrain.loader.distributed import from_every_rank
from cotrain.loader.stream import CotrainStream, pins
from cotrain.loader.validation import EvaluationLoader, nothing_held_out
from cotrain.mixture.fine_tuning import load_recipe
from cotrain.output import write_text
from cotrain.recipe.loading import MixtureLike
from cotrain.samples.collate import Batch
from cotrain.stores.recipe_stores import Stores, open_text_store

log = logging.getLogger(__name__)

_Base = Trainer if TYPE_CHECKING else object
_HELD_OUT: Any = object()  # as `eval_dataset`, without which the Trainer refuses to evaluate


class EpochCallback(TrainerCallback):
    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self._set_epoch, self._epoch = set_epoch, 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._epoch = int(state.epoch or 0)

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._set_epoch(self._epoch)
        self._epoch += 1


class _Epoch(Dataset[Batch]):
    """Any indices give the stream's next batch, so those that are skipped cost nothing."""

    def __init__(self, stream: CotrainStream, samples: int) -> None:
        self._stream, self._samples = stream, samples

    def __len__(self) -> int:
        """Over all ranks, as the Trainer counts examples."""
        return self._samples

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        return next(self._stream)


def epoch_loader(stream: CotrainStream) -> DataLoader[Batch]:
    """A DataLoader is what the Trainer can skip into when it resumes mid-epoch.

    An epoch is rounded up to whole optimizer steps, as the Trainer would cut the last one short.
    """
    accumulation, world_size = stream.distributed.accumulation, stream.distributed.ranks.world_size
    samples = math.ceil(stream.batches_per_epoch / accumulation) * accumulation * stream.batch_size
    return DataLoader(
        _Epoch(stream, samples * world_size),
        batch_size=stream.batch_size,
        sampler=range(samples),
        collate_fn=lambda batch: batch,
        generator=torch.Generator(),  # or starting an epoch would draw from the model's
    )


class HeldOut:
    """One evaluation: this rank's batches of every dataset, and the scores that the model gave them."""

    def __init__(self, loaders: Sequence[EvaluationLoader]) -> None:
        self._loaders = loaders
        self._scores: list[tuple[str, int, dict[str, float]]] = []  # for each batch: its dataset, samples and scores
        self._latest = "", 0  # the dataset and the real samples of the batch last given

    def __len__(self) -> int:
        return sum(map(len, self._loaders))

    def __iter__(self) -> Iterator[Batch]:
        for loader in self._loaders:
            for batch in loader:
                real = batch["position"] >= 0
                self._latest = loader.name, int(real.sum())
                # A batch of fillers alone is still run, as a sharded model needs every rank in each forward pass.
                yield batch if real.all() or not real.any() else {key: value[real] for key, value in batch.items()}

    def record(self, loss: torch.Tensor, outputs: Any) -> None:
        """The latest batch's loss, and every other output that is a single number."""
        dataset, samples = self._latest
        if not samples:
            return
        named = outputs.items() if isinstance(outputs, Mapping) else ()
        scores = {name: value for name, value in named if isinstance(value, torch.Tensor) and value.ndim == 0}
        self._scores.append(
            (dataset, samples, {name: float(value) for name, value in (scores | {"loss": loss.mean()}).items()})
        )

    def means(self) -> tuple[dict[str, float], int]:
        """`SCORE` and `DATASET_SCORE`, and the number of samples. Every rank must call this."""
        batches = list(chain.from_iterable(from_every_rank(self._scores)))
        weighted = defaultdict(list)
        for dataset, samples, scores in batches:
            for name, value in scores.items():
                weighted[name].append((value, samples))
                weighted[f"{dataset}_{name}"].append((value, samples))
        means = {name: fmean(*zip(*pairs, strict=True)) for name, pairs in weighted.items()}
        return means, sum(samples for _, samples, _ in batches)


class CotrainTrainerMixin(_Base):  # type: ignore[valid-type, misc]
    """Feeds a subclass of `transformers.Trainer` from a recipe: `class Mine(CotrainTrainerMixin, MyTrainer)`.

    The batch size and accumulation come from the training arguments, and the workers from the recipe.

    Args:
        recipe: A recipe file, a dataset folder, hf://owner/name, or the recipe's keys.
        args, kwargs: The trainer's own, without `train_dataset`.
    """

    def __init__(self, *args: Any, recipe: MixtureLike, **kwargs: Any) -> None:
        self.recipe = load_recipe(recipe)
        self._stream: CotrainStream | None = None
        self._resumed: dict[str, Any] | None = None  # the state in the checkpoint that this run resumes
        self._origin: tuple[int, int] | None = None  # the optimizer step and the position at which this run began
        self._meter: Meter | None = None
        self._held_out: HeldOut | None = None  # during an evaluation
        super().__init__(*args, **kwargs | {"eval_dataset": kwargs.get("eval_dataset") or _HELD_OUT})
        if self.train_dataset is not None:
            raise CotrainError("Both `recipe` and `train_dataset` name the training data.", "Leave out the dataset.")
        if kwargs.get("data_collator") is None:
            # For `predict`, and saved as the model's tokenizer.
            self.data_collator: Any = Stores(open_text_store(self.recipe)).collator(self.recipe)
        # Given a `forward` with **kwargs, transformers 4 would leave the loss undivided by the accumulation.
        self.model_accepts_loss_kwargs = getattr(self.model, "accepts_loss_kwargs", False)
        self._check_arguments()

    @property
    def stream(self) -> CotrainStream:
        """This rank's stream. Asking for it opens the datasets, which every rank must do together."""
        args, stream = self.args, self._stream
        size, accumulation = self._train_batch_size, args.gradient_accumulation_steps
        if stream is None or (stream.batch_size, stream.distributed.accumulation) != (size, accumulation):
            if stream:  # `auto_find_batch_size` tries another
                stream.close()
            seed: dict[str, Any] = {} if args.data_seed is None else {"seed": args.data_seed}
            ranks: dict[str, Any] = {"rank": args.process_index, "world_size": args.world_size, "together": True}
            stream = CotrainStream(self.recipe, accumulation=accumulation, batch_size=size, **ranks, **seed)
            stream.configure(replace(stream.distributed, pinned=pins(self.recipe, on_cuda=args.device.type == "cuda")))
            self._stream, self._beginning, self._origin = stream, stream.state_dict(), None
            if self._resumed:
                stream.load_state_dict(self._resumed)
        return stream

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """As the Trainer's. A resumed run goes on with the very next sample, on any number of ranks."""
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        stream, has_run = self.stream, self._origin is not None or self._resumed is not None
        self._resumed, self._origin = self._state_in(Path(folder)) if folder else None, None
        if self._resumed or has_run:  # what is refused is refused before the model's weights load
            stream.load_state_dict(self._resumed or self._beginning)
        if self.args.eval_strategy != "no" and self.eval_dataset is _HELD_OUT:
            self._held_out_loaders()
        if folder and self.args.device.type == "cpu":
            _accept_numbered_cpus()
        try:
            return super().train(os.fspath(folder) if folder else resume_from_checkpoint, *args, **kwargs)
        finally:
            self.stream.close()

    def get_train_dataloader(self) -> DataLoader[Batch]:
        return epoch_loader(self.stream)

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], *args: Any, **kwargs: Any) -> Any:
        stream = self.stream
        if self._origin is None:  # only now has the Trainer restored its step
            self._origin = self.state.global_step, stream.restored_position
            self._meter = Meter(stream, self._summed, self.args.world_size)
        stream.seek(self._position())
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def compute_loss(self, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        inherited = super().compute_loss
        if self.args.remove_unused_columns and inherited.__func__ is Trainer.compute_loss:
            inputs = _arguments_of(self.accelerator.unwrap_model(self.model), inputs)
        return inherited(model, inputs, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._meter and self.control.should_log and "loss" in logs:  # the one log that every rank makes
            logs = logs | self._meter.read()
        super().log(logs, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if (self.eval_dataset if eval_dataset is None else eval_dataset) is not _HELD_OUT:
            return super().get_eval_dataloader(eval_dataset)
        return HeldOut([loader.in_batches_of(self.args.eval_batch_size) for loader in self._held_out_loaders()])

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        if not isinstance(dataloader, HeldOut):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self._held_out, device = dataloader, self.args.device
        try:
            # The same noise each time makes evaluations comparable, and leaves training's own as it was.
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.manual_seed(self.args.seed + self.args.process_index)
                output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._held_out = None
            if not self.is_in_train:
                self.stream.close()
        means, samples = dataloader.means()
        metrics = {f"{kwargs.get('metric_key_prefix', 'eval')}_{name}": mean for name, mean in means.items()}
        return output._replace(metrics=output.metrics | metrics, num_samples=samples)

    def prediction_step(self, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        if self._held_out is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        with torch.no_grad(), self.compute_loss_context_manager():
            self._held_out.record(*self.compute_loss(model, self._prepare_inputs(inputs), return_outputs=True))
        return None, None, None  # the Trainer would weigh every batch alike, fillers too

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As the Trainer's, with every dataset's processor beside the weights."""
        if not _internal_call:
            self.save_stream(output_dir or self.args.output_dir)
        super().save_model(output_dir, _internal_call)

    def save_stream(self, folder: str | os.PathLike[str]) -> None:
        """Write the stream's state, which holds the processors, for `Processor.from_checkpoint(folder)`."""
        if self.args.should_save:
            state = self.stream.state_dict() | {"position": self._position()}
            write_text(Path(folder) / STATE_FILE, json.dumps(state))

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        # transformers 4 would resume at the checkpoint's size for a rank, and so change the step on other ranks.
        size = batch_size if self.args.auto_find_batch_size else self.args.train_batch_size
        return super()._inner_training_loop(size, *args, **kwargs)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any, *args: Any, **kwargs: Any) -> None:
        # First, so that no kill leaves a checkpoint that is whole but for the stream.
        self.save_stream(Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}"))
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def _position(self) -> int:
        """Of the next optimizer step. It follows from the step, so a look at the loader takes nothing from training."""
        if self._origin is None:
            return self.stream.restored_position
        step, position = self._origin
        samples = self._train_batch_size * self.args.world_size * self.args.gradient_accumulation_steps
        return position + (self.state.global_step - step) * samples

    def _state_in(self, checkpoint: Path) -> dict[str, Any] | None:
        if (checkpoint / STATE_FILE).exists() or not checkpoint.is_dir():
            return state_in(checkpoint)
        if not self.recipe.allow_changed_resume:
            raise CotrainError(
                f"has no {STATE_FILE}, so it does not say where the stream stood.",
                "Name a checkpoint that this trainer saved; or set `allow_changed_resume: true` in the recipe to "
                "resume the model with the stream at its start.",
                file=checkpoint,
            )
        log.warning("%s has no %s, so the stream starts at position 0.", checkpoint, STATE_FILE)
        return None

    def _held_out_loaders(self) -> list[EvaluationLoader]:
        if self.compute_metrics is not None:
            raise CotrainError(
                "`compute_metrics` needs labels and predictions, which held-out batches do not collect.",
                "Return each metric from the model as a single number beside `loss`; or pass an `eval_dataset`.",
            )
        if not (loaders := self.stream.validation_loaders()):
            raise nothing_held_out()
        return loaders

    def _check_arguments(self) -> None:
        sizes = [getattr(self, f"get_{kind}_size", lambda: 1)() for kind in ("tp", "cp", "sp")]
        if max(*sizes, getattr(self.args, "tp_size", 1)) > 1:
            raise CotrainError(
                "Under tensor, context or sequence parallelism several ranks share a batch, which this trainer does "
                "not arrange.",
                "Give your own trainer a CotrainStream with the data-parallel `rank` and `world_size`.",
            )
        stream, asked = self.stream, self.recipe.global_batch_size or self.recipe.batch_size
        given = stream.batch_size * (self.args.world_size if self.recipe.global_batch_size else 1)
        if asked not in (None, given):
            log.warning("The recipe's batch size is %d, but the training arguments decide, and give %d.", asked, given)

    def _summed(self, values: torch.Tensor) -> torch.Tensor:
        return self.accelerator.reduce(values.to(self.args.device), "sum")


class CotrainTrainer(CotrainTrainerMixin, Trainer):
    """`transformers.Trainer` on a recipe: `CotrainTrainer(model, args, recipe="mix.yaml").train()`."""


@cache
def _accept_numbered_cpus() -> None:
    """On several ranks, transformers 4 loads the optimizer's state onto "cpu:0", a place that torch does not know."""
    torch.serialization.register_package(
        19, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
    )


def _arguments_of(model: Any, batch: Batch) -> Batch:
    """The keys that the model's `forward` takes."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT passes everything on
    parameters = inspect.signature(base.forward).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return batch
    return {key: value for key, value in batch.items() if key in parameters}
