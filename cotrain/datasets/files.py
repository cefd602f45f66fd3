"""Read one file of a dataset: retry what may pass, and tell bad data from everything else."""

import errno
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from cotrain.errors import DataFault, StorageFault, brief

Result = TypeVar("Result")

RETRY_PAUSES_S = (0.05, 0.3, 1.5)
_MAY_PASS = {errno.EIO, errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET}
_NOT_THE_DATA = {errno.EMFILE, errno.ENFILE}
RESTORE = "Restore the file, or leave its episodes out with `exclude_episodes`."


class LfsPointer(DataFault):
    """Git LFS left its pointer where the file should be."""


def read_file(path: Path, read: Callable[[], Result], bad_content: tuple[type[Exception], ...]) -> Result:
    """Run `read`. An I/O error, or one of the library's `bad_content` errors, becomes a `DataFault`."""
    pauses = iter(RETRY_PAUSES_S)
    expected: tuple[type[Exception], ...] = (OSError, *bad_content)
    while True:
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise DataFault(f"{path}: not a regular file. {RESTORE}")
            return read()
        except expected as error:
            code = getattr(error, "errno", None)
            if code in _NOT_THE_DATA:
                raise
            if code not in _MAY_PASS:
                raise _fault(path, error) from error
            if (pause := next(pauses, None)) is None:
                raise StorageFault(f"{path}: reading keeps failing ({error}). Check the storage.") from error
            time.sleep(pause)


def refuse_pointer(path: Path, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise LfsPointer(f"{path}: a Git LFS pointer, not the file itself. Run `git lfs pull` in the dataset.")


def _fault(path: Path, error: Exception) -> DataFault:
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except (FileNotFoundError, NotADirectoryError):
        return DataFault(f"{path}: the file is missing. {RESTORE}")
    except OSError as unopened:
        return DataFault(f"{path}: cannot be opened ({unopened.strerror}). Check its permissions.")
    refuse_pointer(path, head)
    cause = brief(getattr(error, "strerror", None) or error)
    return DataFault(f"{path}: the file is {f'cut or corrupt ({cause})' if head else 'empty'}. {RESTORE}")
