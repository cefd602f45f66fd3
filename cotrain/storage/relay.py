"""Make a forked process's requests in a fresh one.

obstore's threads do not survive a fork, such as a DataLoader's. A request from the child would hang both processes.
"""

import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

from cotrain.storage.retry import Failure

Method = TypeVar("Method", bound=Callable[..., Any])

_PARENT_CHECK_S = 0.5


class _Relay:
    """Each request has a connection of its own, so that threads do not wait for one another."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def call(self, *request: object) -> Any:
        ours, theirs = Pipe()
        try:
            with ours:
                with theirs, self._lock:
                    socket.send_fds(self._channel(), [b"\0"], [theirs.fileno()])
                ours.send(request)
                outcome = ours.recv()
        except (EOFError, ConnectionError):
            raise Failure("the process that makes the requests ended", "Check that memory has not run out") from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _channel(self) -> socket.socket:
        if not self._running or self._running[0].poll() is not None:
            ours, theirs = socket.socketpair()
            ours.setblocking(True)  # whatever socket.setdefaulttimeout says
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                    process_group=0,  # Ctrl-C is for the training process to handle
                )
            weakref.finalize(process, ours.close)
            self._running = process, ours
        return self._running[1]


_relays: list[_Relay] = []  # one for each fork on the way to this process


def relayed(method: Method) -> Method:
    """For a method of a `Remote`, whose arguments and result pickle."""

    @wraps(method)
    def call(storage: Any, *arguments: object) -> Any:
        if not _relays:
            return method(storage, *arguments)
        return _relays[-1].call(storage.unlisted(), method.__name__, arguments)

    return cast(Method, call)


def _serve(channel: socket.socket, parent: int) -> None:
    channel.settimeout(_PARENT_CHECK_S)
    while os.getppid() == parent:  # a fork of the parent may hold its end open
        with suppress(TimeoutError):
            if not (descriptors := socket.recv_fds(channel, 1, 1)[1]):
                return
            threading.Thread(target=_answer, args=[Connection(descriptors[0])], daemon=True).start()


def _answer(connection: Connection) -> None:
    with connection, suppress(EOFError, ConnectionError):
        storage, name, arguments = connection.recv()
        try:
            outcome = getattr(storage, name)(*arguments)
        except Exception as error:  # noqa: BLE001 - the process that asked raises it
            outcome = error
        connection.send(outcome)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _relays.append(_Relay()))

if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
    os._exit(0)
