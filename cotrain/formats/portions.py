"""Read many tables: in portions that ranks can share out, and with many requests under way at once."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice

import numpy as np

from cotrain import limits
from cotrain.errors import DataFault
from cotrain.formats.protocol import Format, Table
from cotrain.parallel import map_ahead
from cotrain.storage.file import File

_FEWEST_EPISODES = 500  # in a portion: about a second's work
_MOST_PORTIONS = 256
_TABLES_AT_ONCE = 32
_SMALL_TABLE_BYTES = limits.MIB  # fetched whole; a larger one may be mostly pictures
_HEAD_START = 8  # tables, as a format reads a few ahead too


def portion_size(episodes: int) -> int:
    """It must not depend on the ranks, as the last bits of the statistics follow it."""
    return max(_FEWEST_EPISODES, episodes // _MOST_PORTIONS)


def portions(format_: Format, episodes: np.ndarray, size: int) -> list[np.ndarray]:
    """The episodes' numbers, at least `size` at a time but for the last, in the order in which the format reads."""
    if len(episodes) <= size:
        return [episodes]
    found, pending = [], []
    for group in format_.episodes_by_table(episodes):
        pending += group
        if len(pending) >= size:
            found.append(np.sort(np.array(pending, np.int64)))
            pending = []
    return [*found, np.sort(np.array(pending, np.int64))] if pending else found


def read_tables(
    format_: Format, episodes: np.ndarray, columns: Sequence[str], texts: Sequence[str]
) -> Iterator[tuple[int, Table | DataFault]]:
    """`Format.tables`. From a remote storage, the coming small files are brought into the block cache meanwhile."""
    if not format_.storage.is_remote or len(episodes) < 2:
        yield from format_.tables(episodes, columns, texts)
        return
    names = dict.fromkeys(filter(None, map(format_.table_name, episodes.tolist())))
    files = (format_.storage.file(name) for name in names)
    with closing(map_ahead(_fetch_if_small, files, _TABLES_AT_ONCE)) as fetched:
        list(islice(fetched, _HEAD_START))
        for table in format_.tables(episodes, columns, texts):
            yield table
            next(fetched, None)


def _fetch_if_small(file: File) -> None:
    with suppress(DataFault):  # the format meets it again, and knows whose it is
        if (identity := file.identity()) and identity.size <= _SMALL_TABLE_BYTES:
            file.read_bytes()
