"""LeRobot's own training loop, fed from a recipe. A few of its script's functions are wrapped while it runs."""

import argparse
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from accelerate.utils import send_to_device
from lerobot.scripts import lerobot_train as script
from lerobot.utils.constants import PRETRAINED_MODEL_DIR

from cotrain.artifacts.checkpoint import state_in
from cotrain.errors import CotrainError, listing
from cotrain.integrations.lerobot.batches import PolicyBatches
from cotrain.integrations.lerobot.policy import SavedProcessors, saved_features, take_saved
from cotrain.loader.validation import nothing_held_out
from cotrain.recipe.loading import load_mixture
from cotrain.samples.collate import Batch

# The functions that are wrapped, and the arguments that they begin with.
_WRAPPED = {
    "submit_to_hf": [],
    "make_accelerator": ["cfg"],
    "make_train_eval_datasets": ["cfg"],
    "make_dataloaders": ["cfg", "dataset", "eval_dataset", "step", "parallel_dims"],
    "make_pre_post_processors": ["policy_cfg"],
}


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m cotrain.integrations.lerobot", add_help=False, allow_abbrev=False)
    parser.add_argument("--recipe", required=not {"-h", "--help"} & set(words))
    parser.add_argument("--import", dest="modules", action="append", default=[])
    ours, theirs = parser.parse_known_args(words)
    for module in ours.modules:
        import_module(module)
    if unknown := [name for name, first in _WRAPPED.items() if _arguments(name)[: len(first)] != first]:
        raise CotrainError(f"This LeRobot differs from 0.7.1 in {listing(unknown)}.", "Install lerobot==0.7.1.")
    run = _Run(ours.recipe)
    wrappers: dict[str, Any] = {name: partial(getattr(run, name), getattr(script, name)) for name in _WRAPPED}
    with (
        patch.multiple(script, **wrappers),
        patch.object(sys, "argv", [parser.prog, "--dataset.repo_id=cotrain", *theirs]),
    ):
        script.main()


def _arguments(name: str) -> list[str]:
    return list(inspect.signature(getattr(script, name)).parameters) if hasattr(script, name) else []


class _Run:
    """Each method stands in for the script's function of its name, which it is given first."""

    batches: PolicyBatches

    def __init__(self, recipe: str) -> None:
        self._recipe = recipe

    def submit_to_hf(self, *_: object) -> None:
        raise CotrainError("A remote job would not get the recipe.", "Leave out --job.target, and run this there.")

    def make_accelerator(self, original: Callable[..., Any], cfg: Any) -> Any:
        """The one call that all ranks make at once before the data is wanted."""
        _refuse_other_data(cfg)
        accelerator = original(cfg)
        ranks = script.ParallelDims.from_config(cfg.parallelism, accelerator.num_processes, accelerator.device.type)
        self._device, self._is_resumed = accelerator.device, cfg.resume
        parent = cfg.checkpoint_path / PRETRAINED_MODEL_DIR if cfg.resume else Path(cfg.policy.pretrained_path or "")
        earlier = saved_features(parent) if cfg.resume or cfg.policy.pretrained_path else None
        self.batches = PolicyBatches(
            self._recipe,
            cfg.policy,
            earlier=earlier,
            rank=ranks.dp_rank,
            world_size=ranks.dp_world_size,
            together=True,
            state=state_in(parent) if cfg.resume else None,
            # A resumed fine-tuning takes from its own checkpoint what it took from its parent, which may be gone.
            **_overrides(self._recipe, cfg, parent if earlier and cfg.policy.pretrained_path else None),
        )
        return accelerator

    def make_train_eval_datasets(self, _: object, cfg: Any) -> tuple[PolicyBatches, None]:
        return self.batches, None

    def make_pre_post_processors(self, original: Callable[..., Any], **arguments: Any) -> tuple[Any, Any]:
        before, after = original(**arguments)
        stream = self.batches.stream
        if take_saved(after) and not (self._is_resumed or stream.recipe.fine_tune_from):
            cause = "This policy was trained with cotrain, and must keep its robots' statistics."
            raise CotrainError(cause, "Download it, and give --policy.path its folder.")
        saved = SavedProcessors(asdict(self.batches.features))
        saved.current_state = stream.state_dict
        after.steps = [*after.steps, saved]
        return before, after

    def make_dataloaders(self, _: object, cfg: Any, *__: object) -> tuple["_Loader", "_Loader | None"]:
        held_out = self.batches.stream.validation_loaders() if cfg.eval_steps else []
        if cfg.eval_steps and not held_out:
            raise nothing_held_out()
        evaluation = _Loader(
            lambda: (self.batches.converted(one) for loader in held_out for one in loader), self._device
        )
        return _Loader(lambda: self.batches, self._device), evaluation if held_out else None


class _Loader:
    """No DataLoader, so accelerate neither shards it nor reads ahead, and a checkpoint has the very next position."""

    def __init__(self, batches: Callable[[], Iterable[Batch]], device: Any) -> None:
        self._batches, self._device, self.sampler = batches, device, self

    def __iter__(self) -> Iterator[Batch]:
        return (send_to_device(batch, self._device) for batch in self._batches())

    def state_dict(self) -> dict[str, int]:
        return {"epoch": 0}

    def set_epoch(self, epoch: int) -> None:
        """The stream has no epochs."""


def _overrides(source: str, cfg: Any, parent: Path | None) -> dict[str, Any]:
    """The launch line's batch size; and where the recipe is silent, its seed, its split and its pretrained policy."""
    recipe, overrides = load_mixture(source), {"batch_size": cfg.batch_size}
    if "seed" not in recipe.model_fields_set and cfg.seed is not None:
        overrides["seed"] = cfg.seed
    validation = {"max_windows": cfg.max_eval_samples} if cfg.max_eval_samples else {}
    if cfg.dataset.eval_split and not (
        recipe.validation.fraction or any(one.validation_episodes for one in recipe.datasets)
    ):
        validation["fraction"] = cfg.dataset.eval_split
    if parent and not recipe.fine_tune_from:
        overrides["fine_tune_from"] = parent
    return overrides | {"validation": validation}


def _refuse_other_data(cfg: Any) -> None:
    data, transforms = cfg.dataset, cfg.dataset.image_transforms
    unfit = {
        "--dataset.repo_id": (data.repo_id != "cotrain" or data.root, "List the dataset in the recipe."),
        "--dataset.episodes": (data.episodes or data.exclude_episodes, "Choose them in the recipe."),
        "--dataset.streaming": (data.streaming, "Set `stream` in the recipe."),
        "--dataset.image_transforms": (
            transforms.enable and transforms.backend != "gpu",
            "The recipe's `video` augments.",
        ),
        "--dataset.use_imagenet_stats=false": (not data.use_imagenet_stats, "Leave it out."),
        "--rename_map": (cfg.rename_map, "Name the embodiment's views as the policy's cameras."),
        "--sample_weighting": (cfg.sample_weighting, "Use `weight`, `balance` or `where_rows`."),
        "--env": (cfg.env, "Evaluate a checkpoint with LeRobotPolicy, which gives the robot's units."),
        "--reward_model": (cfg.policy is None, "Give a policy."),
    }
    for argument, (is_given, advice) in unfit.items():
        if is_given:
            raise CotrainError(f"{argument} cannot be used with a recipe.", advice)
