"""Notice when episodes that a dataset sets aside for evaluation would be trained on."""

import json
from collections.abc import Iterator

import numpy as np

from cotrain.errors import listing
from cotrain.formats.schema import Schema


def split_notes(schema: Schema, trained: np.ndarray) -> Iterator[str]:
    """`trained` is int64, rising: the numbers of the episodes that training draws from."""
    for name, ranges in schema.evaluation_splits.items():
        inside = [trained[slice(*np.searchsorted(trained, [one.start, one.stop]))] for one in ranges]
        if spelt := [f"{numbers[0]}:{numbers[-1] + 1}" for numbers in inside if len(numbers)]:
            yield (
                f"Episode(s) {listing(np.concatenate(inside), 8)} are in the dataset's {name!r} split, and are trained "
                f"on. To keep them out, add {json.dumps(spelt)} to `validation_episodes` or `exclude_episodes`."
            )
