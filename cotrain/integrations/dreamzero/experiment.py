"""DreamZero's own experiment and trainer, fed from a recipe. Importing this imports DreamZero."""

import json
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf, open_dict
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from cotrain.errors import CotrainError
from cotrain.integrations.dreamzero.checkout import dreamzero_module
from cotrain.integrations.dreamzero.encoders import PARTS, facts_of, leaving_out
from cotrain.integrations.dreamzero.fixes import Fixes, apply_fixes
from cotrain.integrations.dreamzero.metadata import METADATA_FILE, common_metadata, metadata_by_group
from cotrain.integrations.dreamzero.settings import has_own_canvases, recipe_of, refuse_contradictions, settings_of
from cotrain.integrations.dreamzero.shapes import OWN_SIZE, encoded_size
from cotrain.integrations.transformers import CotrainTrainerMixin
from cotrain.output import write_text
from cotrain.recipe.mixture import Mixture
from cotrain.samples.collate import Batch
from cotrain.stores.staleness import check_facts
from cotrain.stores.store import Store

upstream: Any = dreamzero_module("experiment.experiment")


class DreamZeroTrainer(CotrainTrainerMixin, upstream.VLATrainer):
    def __init__(self, *, train_dataset: "_NoDataset", **kwargs: Any) -> None:
        super().__init__(recipe=train_dataset.recipe, **kwargs)
        self.train_dataset: Any = self.get_train_dataloader().dataset  # the experiment prints its length

    def compute_loss(self, model: Any, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        if model.training:
            return super().compute_loss(model, inputs, return_outputs, **kwargs)
        outputs = model(inputs)  # its own would add these to the running means of training
        return (outputs["loss"], outputs) if return_outputs else outputs["loss"]


class Experiment(upstream.VLAExperiment):
    """`config` is DreamZero's, with `recipe`, and perhaps `recipe_overrides` and `fixes`."""

    def __init__(self, config: Any) -> None:
        if config.load_from_yaml is not None:
            ours = {key: config[key] for key in ("recipe", "recipe_overrides", "fixes") if key in config}
            config = OmegaConf.create({**OmegaConf.to_container(OmegaConf.load(config.load_from_yaml)), **ours})  # type: ignore[dict-item]
        # What can be refused is refused before the weights load.
        self._recipe, self._fixes = recipe_of(config), Fixes.parse(dict(config.get("fixes", {})), "fixes")
        head = config.model.config.action_head_cfg.config
        if has_own_canvases(self._recipe) and encoded_size(head):
            with open_dict(head):
                head.update(OWN_SIZE)
        self._replaced_parts = _replaced_parts(self._recipe, head)
        refuse_contradictions(
            config, self._recipe, HydraConfig.get().overrides.task if HydraConfig.initialized() else []
        )
        _configure(config, self._recipe)
        evaluates = config.training_args.get("eval_strategy", "no") != "no"
        if evaluates and not self._fixes.no_grad:
            raise CotrainError("DreamZero's model fails in evaluation without the fix `no_grad`.", "Turn it on.")
        super().__init__(config)
        self.trainer.add_callback(_MetadataWriter(self.trainer, self.exp_cfg_dir))

    def create_model(self, cfg: Any, training_args: TrainingArguments) -> torch.nn.Module:
        head = cfg.model.config.action_head_cfg
        with leaving_out(self._replaced_parts, head.config):
            model = super().create_model(cfg, training_args)
        # A checkpoint names the encoders all the same, so that serving loads them from their own files.
        model.config.action_head_cfg = OmegaConf.to_container(head, resolve=True)
        apply_fixes(model, **self._fixes.model_dump())
        return model

    def create_train_dataset(self, cfg: Any, model: torch.nn.Module) -> "_NoDataset":
        return _NoDataset(self._recipe)

    def create_data_collator(self, cfg: Any, model: torch.nn.Module) -> None:
        """Its own would put a second template round each prompt."""


class _NoDataset:
    """Takes the recipe to the trainer, by the way that the experiment has for a dataset."""

    def __init__(self, recipe: Mixture) -> None:
        self.recipe = recipe
        self.merged_metadata: dict[str, Any] = {}

    def __str__(self) -> str:
        return f"A cotrain recipe of {', '.join(entry.path for entry in self.recipe.datasets)}"


class _MetadataWriter(TrainerCallback):
    """Writes the statistics for DreamZero's own server, once a resume has settled which they are."""

    def __init__(self, trainer: DreamZeroTrainer, folder: Path) -> None:
        self._trainer, self._folder = trainer, folder

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        torch.distributed.barrier()  # every rank has written the experiment's own, empty one
        # It has each camera's resolution, and a run from stored latents opens no video.
        if args.should_save and not self._trainer.recipe.precomputed.latents:
            metadata = common_metadata(metadata_by_group(self._trainer.stream.mixture))
            write_text(self._folder / METADATA_FILE, json.dumps(metadata, indent=2))

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer.save_stream(str(args.output_dir))  # beside the final weights


def _replaced_parts(recipe: Mixture, head_config: Any) -> list[str]:
    """The encoders that the recipe's stores stand in for. A store that other ones made is refused."""
    replaced: list[str] = []
    for kind, parts in PARTS.items():
        if address := getattr(recipe.precomputed, kind):
            check_facts(Store.open(address, kind, recipe.on_error.retry_seconds), facts_of(kind, head_config))
            replaced += parts
    return replaced


def _configure(config: Any, recipe: Mixture) -> None:
    ours = f"{__name__}.{DreamZeroTrainer.__name__}"
    if config.trainer._target_ not in ("groot.vla.experiment.VLATrainer", ours):
        raise CotrainError(
            f"The launch line names the trainer {config.trainer._target_}, which cotrain would replace.",
            "Leave it out, or mix CotrainTrainerMixin into that trainer in a program of your own.",
        )
    arguments = config.training_args
    with open_dict(config):
        config.load_from_yaml, config.trainer._target_ = None, ours
        settings = settings_of(recipe)
        if config.get("tokenizer_path") not in (None, Mixture.model_fields["tokenizer"].default):
            del settings["tokenizer_path"]  # it gives the same ids, and has the files that transformers wants
        config.update(settings)
        config.train_dataset = None  # or its data's root would have to be named
        arguments.setdefault("eval_strategy", config.eval_strategy)  # which its conf.yaml never passes on
        # Its default of 64 samples would not fit.
        arguments.per_device_eval_batch_size = min(
            arguments.per_device_eval_batch_size, arguments.per_device_train_batch_size
        )
