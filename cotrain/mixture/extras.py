"""Find the columns that a recipe's `extras` pass through to its batches."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cotrain.errors import CotrainError, listing, nearest
from cotrain.formats.base import Schema

RAW_STATE, FPS = MADE_EXTRAS = "raw_state", "fps"  # which are no columns


class Extra(NamedTuple):
    shape: tuple[int, ...]  # of one step
    dtype: np.dtype


def extra_columns(names: Sequence[str], renamed: Mapping[str, str], schema: Schema) -> dict[str, str]:
    """By name, for those that the dataset has: the column of that name, or the only one that ends in it."""
    for name, column in renamed.items():
        if name not in names:
            raise CotrainError(f"`extra_columns` names {name!r}, which is not in `extras`.", "List it there.")
        if column not in schema.columns:
            raise CotrainError(f"the dataset has no column {column!r}.", f"Name one of: {listing(schema.columns)}.")
    found = dict(renamed)
    for name in (name for name in names if name not in MADE_EXTRAS and name not in renamed):
        endings = [column for column in schema.columns if column.endswith((f".{name}", f"/{name}"))]
        columns = [name] if name in schema.columns else endings
        if len(columns) > 1:
            raise CotrainError(
                f"the extra {name!r} could be {listing(columns)}.",
                f"Give its whole name, or say which under the dataset's `extra_columns: {{{name}: COLUMN}}`.",
            )
        found |= dict(zip([name], columns, strict=False))
    return found


def batch_extras(names: Sequence[str], datasets: Mapping[str, tuple[Schema, Mapping[str, str]]]) -> dict[str, Extra]:
    """`datasets` gives, by name, each one's schema and its `extra_columns`."""
    extras = {}
    for name in (name for name in names if name not in MADE_EXTRAS):
        columns = {key: schema.columns[found[name]] for key, (schema, found) in datasets.items() if name in found}
        if not columns:
            known = dict.fromkeys(column for schema, _ in datasets.values() for column in schema.columns)
            raise CotrainError(
                f"extras: no dataset has a column of numbers called {name!r}.",
                f"Did you mean {nearest(name, known)!r}? There are: {listing(known)}.",
            )
        (one, first), *others = columns.items()
        for other, column in others:
            if column.width != first.width:
                raise CotrainError(
                    f"extras: {name!r} is {first.width} wide in {one}, and {column.width} in {other}.",
                    "Give them two names in `extras`, and say which column is which with `extra_columns`.",
                )
        dtype = np.result_type(*(column.dtype for column in columns.values()))
        is_unsigned = dtype.kind == "u" and dtype.itemsize > 1  # which torch can hardly compute with
        shape = (first.width,) if first.shape is None else first.shape
        extras[name] = Extra(shape, np.dtype(np.int64) if is_unsigned else dtype)
    return extras
