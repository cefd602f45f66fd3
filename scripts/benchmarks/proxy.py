"""An HTTP proxy on loopback that delays, counts and spoils the requests to an object store."""

import random
import socket
import threading
import time
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

FAULTS = ("error", "throttled", "cut", "dropped")


class Served(NamedTuple):
    method: str
    path: str  # with its query
    size: int  # of the answer's body


class Proxy(ThreadingHTTPServer):
    """Its attributes may be changed while it runs."""

    request_queue_size = 256

    def __init__(self, upstream: str, delay_s: float = 0.0) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.endpoint = urlsplit(upstream).netloc, f"http://127.0.0.1:{self.server_port}"
        self.delay_s = delay_s
        self.reset()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()

    def reset(self) -> None:
        self.fault_share, self.rng, self.away_until = 0.0, random.Random(0), 0.0
        self.intercept = lambda request: None  # may give a status, headers and a body in the store's place
        self._kinds = cycle(FAULTS)
        self.served: list[Served] = []
        self.faults: list[str] = []

    def next_fault(self) -> str | None:
        """The kinds come in turn, so that a few faults cover them all."""
        if time.monotonic() < self.away_until:
            return "away"
        return next(self._kinds) if self.rng.random() < self.fault_share else None

    def go_away(self, seconds: float) -> None:
        self.away_until = time.monotonic() + seconds

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        """A client that is killed leaves in the middle of a request."""


def s3_error(status: int, code: str, more: str = "") -> tuple[int, list[tuple[str, str]], bytes]:
    return status, [], f"<?xml version='1.0'?><Error><Code>{code}</Code>{more}</Error>".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def handle_request(self) -> None:
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(proxy.delay_s)
        if fault := proxy.next_fault():
            proxy.faults.append(fault)
        if fault in ("away", "dropped"):
            return self._hang_up()
        made_up = {"error": s3_error(500, "InternalError"), "throttled": s3_error(503, "SlowDown")}.get(fault)
        status, headers, content = made_up or proxy.intercept(self) or self._forwarded(body)
        proxy.served.append(Served(self.command, unquote(self.path), len(content)))
        self.send_response_only(status)
        for name, value in ({"content-length": len(content)} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
        return self._hang_up() if fault == "cut" else None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def _forwarded(self, body: bytes) -> tuple[int, list[tuple[str, str]], bytes]:
        """With the client's own Host, which it has signed."""
        connection = HTTPConnection(self.server.upstream)
        try:
            connection.request(self.command, self.path, body or None, dict(self.headers))
            answer = connection.getresponse()
            headers = [(name.lower(), value) for name, value in answer.getheaders()]
            kept = [header for header in headers if header[0] not in ("connection", "transfer-encoding")]
            return answer.status, kept, answer.read()
        finally:
            connection.close()

    def _hang_up(self) -> None:
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
