"""What one rank has handed to training so far. Kept on the host, so that reading it never waits for a GPU."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from cotrain.samples.assembly import Sample

INSTANCE_FLAGS = {
    "cotrain": "is_cotrain_instance",
    "lapa": "is_lapa_instance",
    "dream": "is_dream_instance",
    "real_action": "has_real_action",
}


@dataclass
class Tally:
    datasets: Counter[int] = field(default_factory=Counter)
    instances: Counter[str] = field(default_factory=Counter)
    skips: int = 0
    waiting_s: float = 0.0

    def count(self, samples: Sequence[Sample]) -> None:
        """A transform may have removed any key."""
        self.datasets.update(int(sample["dataset_index"]) for sample in samples if "dataset_index" in sample)
        self.instances.update(kind for sample in samples for kind, key in INSTANCE_FLAGS.items() if sample.get(key))
