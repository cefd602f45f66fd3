"""Notice when episodes that a dataset sets aside for evaluation would be trained on."""

import json
from collections.abc import Iterator

import numpy as np

from cotrain.errors import listing
from cotrain.formats.schema import Schema


def split_notes(schema: Schema, trained: np.ndarray) -> Iterator[str]:
    """`trained` is int64, rising: the numbers of the episodes that training draws from."""
    for name, ranges in schema.evaluation_splits.items():
        inside = np.zeros(len(trained), bool)
        for one in ranges:
            inside[slice(*np.searchsorted(trained, [one.start, one.stop]))] = True
        edges = np.flatnonzero(np.diff(inside, prepend=False, append=False)).reshape(-1, 2)
        if spelt := [f"{trained[first]}:{trained[end - 1] + 1}" for first, end in edges]:
            yield (
                f"Episode(s) {listing(trained[inside], 8)} are in the dataset's {name!r} split, and are trained "
                f"on. To keep them out, add {json.dumps(spelt)} to `validation_episodes` or `exclude_episodes`."
            )
