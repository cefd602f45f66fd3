"""Servers on loopback that behave as their services' documentation allows."""

import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
import torch

from cotrain import CotrainError, CotrainStream
from tests.painted import painted_dataset

BRIEF = {"on_error": {"retry_seconds": 0}}


@pytest.fixture
def serve():
    servers = []

    def start(handler):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()


@pytest.fixture
def refusing(serve, s3):
    """A server's address, and the query and headers of each request that it has refused."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((parse_qs(urlsplit(self.path).query), self.headers))
            self.send_error(403)

        do_HEAD = do_GET

    return serve(Handler), requests


def test_an_azure_connection_string_may_have_only_a_signature(refusing, monkeypatch, small_recipe):
    address, requests = refusing
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING", f"BlobEndpoint={address}/account;SharedAccessSignature=sp=rl&sig=dummy"
    )
    with pytest.raises(CotrainError, match="403"):
        CotrainStream(small_recipe("az://robots/arm", **BRIEF))
    assert {query["sig"][0] for query, _ in requests} == {"dummy"}


@pytest.mark.parametrize("skips", [False, True])
def test_s3_requests_are_unsigned_when_asked_although_there_are_keys(refusing, monkeypatch, small_recipe, skips):
    address, requests = refusing
    monkeypatch.setenv("AWS_ENDPOINT_URL", address)
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", str(skips).lower())
    with pytest.raises(CotrainError, match="403"):
        CotrainStream(small_recipe(f"s3://robots-{skips}/arm".lower(), **BRIEF))
    assert {"Authorization" in headers for _, headers in requests} == {not skips}


def test_a_web_server_may_ignore_ranges(serve, s3, tmp_path, small_recipe, monkeypatch):
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    root = painted_dataset(tmp_path / "arm", [30])
    address = serve(partial(SimpleHTTPRequestHandler, directory=tmp_path))
    served, local = (CotrainStream(small_recipe(path)).sample(0, 0, 9) for path in (f"{address}/arm", root))
    assert all(torch.equal(served[key], local[key]) for key in local)


def test_a_bucket_of_the_hub_is_not_taken_for_a_dataset(small_recipe):
    with pytest.raises(CotrainError, match="bucket"):
        CotrainStream(small_recipe("hf://buckets/owner/name", **BRIEF))
