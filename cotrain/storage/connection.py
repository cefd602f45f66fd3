"""One version of a remote file as a seekable file, read through the block cache."""

import errno
import hashlib
import io
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator

from cotrain.parallel import map_ahead
from cotrain.storage.blocks import BLOCK_BYTES, block_cache
from cotrain.storage.turns import turn

_REQUEST_BLOCKS = 128  # 8 MiB, past which several requests at once are faster than one
_REQUESTS_AT_ONCE = 4
_GAP_BLOCKS = 2  # cached blocks that are fetched again, rather than split a request
_WHOLE_BLOCKS = 3  # a file this small is fetched whole, as its readers jump between its ends
_HELD_BLOCKS = 2 * _REQUEST_BLOCKS
_TURN_S = 10.0


class Connection(io.RawIOBase):
    """`version` names the content among all others. `read_range` makes one request, from a start to a stop."""

    def __init__(self, version: str, size: int, read_range: Callable[[int, int], bytes]) -> None:
        self._version, self._size, self._read_range = version.encode(errors="surrogatepass"), size, read_range
        self._cache, self._offset = block_cache(), 0
        self._held: OrderedDict[int, bytes] = OrderedDict()
        self._fetched = range(0)  # the latest blocks that were fetched one after another

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int | None = -1) -> bytes:
        start = self._offset
        stop = self._size if size is None or size < 0 else min(start + size, self._size)
        if start >= stop:
            return b""
        wanted = range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))
        blocks = {index: block for index in wanted if (block := self._held.get(index) or self._cached(index))}
        if missing := [index for index in wanted if index not in blocks]:
            blocks |= self._fetch(self._with_read_ahead(missing))
        self._hold(blocks)
        parts = [memoryview(blocks[index]) for index in wanted]
        parts[-1] = parts[-1][: stop - wanted[-1] * BLOCK_BYTES]
        parts[0] = parts[0][start % BLOCK_BYTES :]
        self._offset = stop
        return b"".join(parts)

    def _with_read_ahead(self, missing: list[int]) -> list[int]:
        """A reader that walks on in small steps gets as much again as it has had, so that half at most is wasted."""
        if self._size <= _WHOLE_BLOCKS * BLOCK_BYTES:
            return list(range(-(-self._size // BLOCK_BYTES)))
        walks_on = 0 <= missing[0] - self._fetched.stop <= _GAP_BLOCKS
        so_far = self._fetched if walks_on else range(missing[0], missing[0])
        stop = min(missing[0] + min(len(so_far), _REQUEST_BLOCKS), -(-self._size // BLOCK_BYTES))
        self._fetched = range(so_far.start, max(stop, missing[-1] + 1))
        return [*missing, *range(missing[-1] + 1, stop)]

    def _fetch(self, missing: list[int]) -> dict[int, bytes]:
        runs = list(_runs(missing))
        if len(runs) == 1:
            return self._fetch_run(runs[0])
        fetched = map_ahead(self._fetch_run, runs, _REQUESTS_AT_ONCE)
        return {index: block for blocks in fetched for index, block in blocks.items()}

    def _fetch_run(self, run: range) -> dict[int, bytes]:
        with turn(self._key(run[0]), _TURN_S):
            blocks = {index: block for index in run if (block := self._cached(index))}  # another's turn came first
            if missing := [index for index in run if index not in blocks]:
                start, stop = missing[0] * BLOCK_BYTES, min((missing[-1] + 1) * BLOCK_BYTES, self._size)
                if len(content := self._read_range(start, stop)) != stop - start:
                    raise OSError(errno.EIO, f"{len(content)} bytes came, where {stop - start} were asked for")
                for index in missing:
                    offset = index * BLOCK_BYTES - start
                    blocks[index] = content[offset : offset + BLOCK_BYTES]
                    self._cache.put(self._key(index), blocks[index])
        return blocks

    def _cached(self, index: int) -> bytes | None:
        return self._cache.get(self._key(index))

    def _hold(self, blocks: dict[int, bytes]) -> None:
        """For the many tiny reads of a parser, and so that reading ahead works on a full disk."""
        self._held.update(blocks)
        while len(self._held) > _HELD_BLOCKS:
            self._held.popitem(last=False)

    def _key(self, index: int) -> bytes:
        return hashlib.blake2b(b"%d %b" % (index, self._version), digest_size=16).digest()


def _runs(indices: list[int]) -> Iterator[range]:
    """The requests that cover these blocks, whose numbers rise."""
    first = last = indices[0]
    for index in indices[1:]:
        if index - last > _GAP_BLOCKS + 1 or index - first >= _REQUEST_BLOCKS:
            yield range(first, last + 1)
            first = index
        last = index
    yield range(first, last + 1)
