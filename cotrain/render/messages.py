"""What the training process and a worker say to each other."""

import os
import socket
from multiprocessing.connection import Connection
from typing import NamedTuple

from cotrain.samples.shot import Shown

URGENT, IN_TURN, WHEN_IDLE = range(3)


class Paint(NamedTuple):
    job: int
    shot: bytes  # pickled apart, so that a class which the worker cannot import fails this job alone
    buffer: int
    shape: tuple[int, ...]  # of the batch's images
    row: int
    priority: int


class DecodeAhead(NamedTuple):
    stretch: bytes  # pickled


class Fetch(NamedTuple):
    """Bring a remote file's bytes into the block cache."""

    call: bytes  # pickled
    at_once: int  # the most threads for its format


class Map(NamedTuple):
    """The buffer's descriptor follows."""

    buffer: int
    size: int


class Unmap(NamedTuple):
    buffer: int


class Forget(NamedTuple):
    """The stream has jumped, so the kept frames are of no more use."""


class Painted(NamedTuple):
    job: int
    outcome: Shown | Exception


class Logged(NamedTuple):
    logger: str
    level: int
    text: str


def send_descriptor(connection: Connection, descriptor: int) -> None:
    with _socket_of(connection) as channel:
        socket.send_fds(channel, [b"\0"], [descriptor])


def receive_descriptor(connection: Connection) -> int:
    with _socket_of(connection) as channel:
        _, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    if not descriptors:
        raise EOFError
    return descriptors[0]


def _socket_of(connection: Connection) -> socket.socket:
    channel = socket.socket(fileno=os.dup(connection.fileno()))
    channel.setblocking(True)  # whatever socket.setdefaulttimeout says
    return channel
