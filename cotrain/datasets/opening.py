"""From a recipe's `path` to a dataset. A new format would be recognised here."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from cotrain.datasets.lerobot.dataset import LeRobotDataset
from cotrain.datasets.protocol import Dataset
from cotrain.datasets.storage import Folder
from cotrain.errors import CotrainError
from cotrain.recipe.loading import HUB_PREFIX


def open_dataset(
    path: str,
    revision: str | None = None,
    choose: Callable[[np.ndarray], np.ndarray] = lambda ids: np.ones(len(ids), bool),
) -> Dataset:
    """`choose` takes the numbers of all episodes and returns a mask of those to use."""
    if path.startswith(HUB_PREFIX):
        from cotrain.datasets.hub import open_hub_folder  # slow to import

        return LeRobotDataset(open_hub_folder(path, revision), choose)
    if "://" in path:
        raise CotrainError(f"{path}: only folders and hf://owner/name can be read. Download or mount the dataset.")
    return LeRobotDataset(Folder(Path(path).absolute()), choose)
