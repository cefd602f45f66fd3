"""Ask h5py about a file, in a process of its own.

The HDF5 library can crash, loop or take gigabytes on a damaged file, and it runs under one lock. Its bytes are read
here, through the storage, and sent to it.
"""

import io
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from cotrain.errors import DataFault
from cotrain.storage.base import RESTORE, File

Result = TypeVar("Result")

STALL_CPU_S = 5.0  # the CPU time that the library may spend without reading anything new
_CRASHES = {-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, -signal.SIGFPE, -signal.SIGILL}


class _Damaged(Exception):
    pass


class _Ended(Exception):
    pass


class _Process:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("sandbox_process.py")), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # the library's last words would only bury the message about the file
                pass_fds=[theirs.fileno()],
                env=os.environ
                | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=0,  # Ctrl-C is for the training process to handle
            )
        self.stop = weakref.finalize(self, _stop, self._process, self.connection)
        _started.add(self)

    def status(self) -> int:
        """Once it has closed its end."""
        return self._process.wait()

    def disown(self) -> None:
        self.stop.detach()
        self.connection.close()
        self._process.returncode = 0


_started: "weakref.WeakSet[_Process]" = weakref.WeakSet()
_idle: list[_Process] = []


class OpenFile:
    def __init__(self, file: File, content: io.RawIOBase, process: _Process) -> None:
        self.file, self._content, self._connection = file, content, process.connection
        self._opening: tuple[int, float] | None = (content.seek(0, os.SEEK_END), STALL_CPU_S)

    def ask(self, *question: Any) -> Any:
        """The name of a method of `sandbox_process.Questions`, and its arguments."""
        try:
            if self._opening:
                self._connection.send(self._opening)
                self._opening = None
            self._connection.send(question)
            while (answer := self._connection.recv())[0] == "read":
                self._connection.send_bytes(self.read(*answer[1]))
        except (EOFError, OSError) as error:
            raise _Ended from error
        outcome, value = answer
        if outcome == "refused":
            raise DataFault(value[0], value[1] if len(value) > 1 else RESTORE, file=self.file)
        if outcome == "damaged":
            raise _Damaged(value)
        return value

    def read(self, offset: int, count: int) -> bytes:
        """Fewer at the end of the file."""
        self._content.seek(offset)
        return self._content.read(count) or b""

    def close(self) -> None:
        if not self._opening:
            with suppress(OSError):  # whoever takes the process next finds that it has ended
                self._connection.send(None)


def with_file(file: File, use: Callable[[OpenFile], Result]) -> Result:
    """`use` of the open file, which may be called again. A damaged file is a `DataFault`."""

    def read(content: io.RawIOBase) -> Result:
        # One that has been used may have ended for lack of work, or of what an earlier file did to it.
        if used := _take_idle():
            with suppress(_Ended):
                return _use(used, OpenFile(file, content, used), use)
        fresh = _Process()
        try:
            return _use(fresh, OpenFile(file, content, fresh), use)
        except _Ended:
            if fresh.status() in _CRASHES:
                raise _Damaged("the HDF5 library crashes on it") from None
            raise OSError(f"the process that runs h5py ended with status {fresh.status()}") from None

    return file.read_with(read, _Damaged)


def _use(process: _Process, opened: OpenFile, use: Callable[[OpenFile], Result]) -> Result:
    is_listening = True
    try:
        return use(opened)
    except (DataFault, _Damaged):
        raise
    except BaseException as error:  # it may be in the middle of an answer
        is_listening = False
        if isinstance(error, _Ended) and process.status() == -signal.SIGPROF:
            raise _Damaged("the HDF5 library never finishes reading it") from None
        raise
    finally:
        if is_listening:
            opened.close()
            _idle.append(process)
        else:
            process.stop()


def _take_idle() -> _Process | None:
    try:
        return _idle.pop()
    except IndexError:  # a test for emptiness would race with other threads
        return None


def _stop(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    process.kill()
    connection.close()
    process.wait()


def _disown_all() -> None:
    """In a forked child, whose copies stand for its parent's processes."""
    for process in _started:
        process.disown()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
