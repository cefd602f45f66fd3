"""A DataLoader round one of our loaders, because `Fabric.setup_dataloaders` takes nothing else."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from cotrain.samples.collator import Batch


class LoaderShell(DataLoader[Batch]):
    """It loads nothing itself, and shows that its batches are one rank's already, so nobody divides them again.

    `dataset` is the loader. Lightning may rebuild a DataLoader with further arguments, which mean nothing here.
    """

    dataset: Any
    _is_accelerate_prepared = True

    def __init__(self, dataset: Any, **_: Any) -> None:
        super().__init__(dataset, None, sampler=DistributedSampler(dataset, num_replicas=1, rank=0, shuffle=False))
        # Fabric's wrapper copies these, and nothing of the class.
        vars(self).update({name: value for name, value in vars(dataset).items() if not name.startswith("_")})

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return iter(self.dataset)

    def close(self) -> None:
        self.dataset.close()


class TrainLoaderShell(LoaderShell):
    def state_dict(self) -> dict[str, Any]:
        return self.dataset.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dataset.load_state_dict(state)
