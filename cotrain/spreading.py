"""While rank 0 sets up, the other ranks of its machine do portions of its long work."""

import logging
import pickle
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, TypeVar

from cotrain.errors import CotrainError
from cotrain.parallel import map_ahead

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")


class Siblings:
    """Rank 0's ends of the connections. At the other end of each, a rank is in `serve`."""

    def __init__(self, connections: Sequence[Connection]) -> None:
        self.connections, self.busy = connections, threading.Lock()


current_siblings: ContextVar[Siblings | None] = ContextVar("current_siblings", default=None)


def spread(function: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result, None, None]:
    """`map`, on as many ranks as are free to take part. The results come in order, whoever computed them."""
    siblings = current_siblings.get()
    if len(items) < 2 or not siblings or not siblings.connections or not siblings.busy.acquire(blocking=False):
        yield from map(function, items)
        return
    try:
        yield from _among(siblings.connections, function, items)
    finally:
        siblings.busy.release()


def serve(connection: Connection) -> None:
    """Until rank 0 hangs up. It sends a pickled function, and then items for it, each in a list."""
    function: Any = None
    with connection, suppress(EOFError, OSError):
        while True:
            message = connection.recv()
            try:
                if isinstance(message, bytes):
                    function = None
                    function = pickle.loads(message)
                    continue
                reply = pickle.dumps([function(*message)])
            except CotrainError as error:
                reply = pickle.dumps(error)
            except Exception:  # rank 0 then does the item itself, and so meets a real fault with its own traceback
                log.debug("A portion of rank 0's set-up is handed back.", exc_info=True)
                reply = pickle.dumps(None)
            if not isinstance(message, bytes):
                connection.send_bytes(reply)


def _among(
    connections: Sequence[Connection], function: Callable[[Item], Result], items: Sequence[Item]
) -> Generator[Result, None, None]:
    try:
        pickled = pickle.dumps(function)
    except (pickle.PicklingError, TypeError, AttributeError):  # a format or step that is local to a function
        yield from map(function, items)
        return
    idle: SimpleQueue[Connection | None] = SimpleQueue()  # None is this process
    for connection in (*connections, None):
        idle.put(connection)
    told: set[Connection] = set()
    here = threading.Lock()  # a format need not be safe for threads

    def asked(connection: Connection, item: Item) -> list[Result] | CotrainError | None:
        try:
            if connection not in told:
                told.add(connection)
                connection.send(pickled)
            connection.send([item])
            return connection.recv()
        except (EOFError, OSError):  # that rank has died, which the process group will report
            return None

    def run(item: Item) -> Result:
        connection = idle.get()
        try:
            if isinstance(reply := connection and asked(connection, item), CotrainError):
                raise reply
            if reply:
                return reply[0]
            with here:
                return function(item)
        finally:
            idle.put(connection)

    yield from map_ahead(run, items, len(connections) + 1)
