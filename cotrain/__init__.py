"""Batches for video-diffusion robot models, from a mixture of robot and human video datasets.

- `CotrainDataModule`: the mixture, for Lightning or a loop of your own.
- `CotrainDataset`: its samples as a plain torch dataset.
- `DreamTransform` and `CotrainCollator`: model inputs from bare arrays.
- `Processor`: the same transforms for serving, forward and inverse.
- `MixtureMonitor` and `StepCheckpoint`: Lightning callbacks.
- `CotrainError`: every error that a user can mend.

`cotrain.steps` has what it takes to write a step. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cotrain.errors import CotrainError

if TYPE_CHECKING:
    from cotrain.loading.dataset import CotrainDataset
    from cotrain.serving.processor import Processor
    from cotrain.training.checkpoints import StepCheckpoint
    from cotrain.training.datamodule import CotrainDataModule
    from cotrain.training.monitor import MixtureMonitor
    from cotrain.transforms.collator import CotrainCollator
    from cotrain.transforms.dream import DreamTransform

__version__ = "0.1.0"
__all__ = [
    "CotrainCollator",
    "CotrainDataModule",
    "CotrainDataset",
    "CotrainError",
    "DreamTransform",
    "MixtureMonitor",
    "Processor",
    "StepCheckpoint",
]

# Imported on first use, so that `import cotrain` loads neither torch nor Lightning.
_HOMES = {
    "CotrainCollator": "transforms.collator",
    "CotrainDataModule": "training.datamodule",
    "CotrainDataset": "loading.dataset",
    "DreamTransform": "transforms.dream",
    "MixtureMonitor": "training.monitor",
    "Processor": "serving.processor",
    "StepCheckpoint": "training.checkpoints",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cotrain' has no attribute {name!r}")
    return getattr(import_module(f"cotrain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
