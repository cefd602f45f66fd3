"""Batches for video-diffusion robot models, from a mixture of robot and human video datasets.

- `CotrainStream`: the mixture's batches, for a loop of your own.
- `CotrainDataModule`: the same, for Lightning.
- `CotrainTrainer` and `CotrainTrainerMixin`: the same, for `transformers.Trainer`.
- `CotrainDataset`: its samples as a plain torch dataset.
- `DreamTransform` and `CotrainCollator`: model inputs from bare arrays.
- `Processor`: the same transforms for serving, forward and inverse.
- `PolicyRunner`: the control loop round a processor and a model.
- `MixtureMonitor` and `StepCheckpoint`: Lightning callbacks.
- `register_transform`: a transform of your own, for recipes to name.
- `CotrainError`: every error that a user can fix.

`cotrain.steps` has what it takes to write a step, and `cotrain.formats` a dataset format. `cotrain.precompute` stores
text embeddings and latents, and `cotrain.integrations.dreamzero` and `.lerobot` train and serve those projects' models.
`cotrain.testing` writes small datasets. The rest is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cotrain.errors import CotrainError

if TYPE_CHECKING:
    from cotrain.integrations.lightning.checkpoints import StepCheckpoint
    from cotrain.integrations.lightning.datamodule import CotrainDataModule
    from cotrain.integrations.lightning.monitor import MixtureMonitor
    from cotrain.integrations.torch_dataset import CotrainDataset
    from cotrain.integrations.transformers import CotrainTrainer, CotrainTrainerMixin
    from cotrain.loader.stream import CotrainStream
    from cotrain.samples.collate import CotrainCollator
    from cotrain.samples.transforms import register_transform
    from cotrain.serving.processor import Processor
    from cotrain.serving.runner import PolicyRunner
    from cotrain.serving.transform import DreamTransform

__version__ = "0.2.0"
__all__ = [
    "CotrainCollator",
    "CotrainDataModule",
    "CotrainDataset",
    "CotrainError",
    "CotrainStream",
    "CotrainTrainer",
    "CotrainTrainerMixin",
    "DreamTransform",
    "MixtureMonitor",
    "PolicyRunner",
    "Processor",
    "StepCheckpoint",
    "register_transform",
]

# Imported on first use, so that `import cotrain` loads neither torch nor Lightning.
_HOMES = {
    "CotrainCollator": "samples.collate",
    "CotrainDataModule": "integrations.lightning.datamodule",
    "CotrainDataset": "integrations.torch_dataset",
    "CotrainStream": "loader.stream",
    "CotrainTrainer": "integrations.transformers",
    "CotrainTrainerMixin": "integrations.transformers",
    "DreamTransform": "serving.transform",
    "MixtureMonitor": "integrations.lightning.monitor",
    "PolicyRunner": "serving.runner",
    "Processor": "serving.processor",
    "StepCheckpoint": "integrations.lightning.checkpoints",
    "register_transform": "samples.transforms",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cotrain' has no attribute {name!r}")
    return getattr(import_module(f"cotrain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
