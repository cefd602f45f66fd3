"""Enough of the Hugging Face Hub, on loopback, for huggingface_hub to list and download a dataset."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "owner/painted"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # by name and by commit: the commit, and its files
        self.downloaded = []
        self.requests = 0
        self.failures = {}  # by part of a path: the statuses with which it is answered first

    def publish(self, revision, root):
        files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions[revision] = self.revisions[commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        for part, statuses in self.server.failures.items():
            if part in self.path and statuses:
                return self._answer(statuses.pop(), {})
        route = re.fullmatch(r"(?:/api)?/datasets/(.+?)/(resolve|tree)/([^/]+)/?(.*)", urlsplit(self.path).path)
        if not route or route[1] != REPOSITORY:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        if unquote(route[3]) not in self.server.revisions:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        (commit, files), name = self.server.revisions[unquote(route[3])], unquote(route[4])
        if route[2] == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(files[path]), "oid": _oid(files[path])} for path in files
            ]
            return self._answer(200, {"Content-Type": "application/json"}, json.dumps(tree).encode())
        if name not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.downloaded.append(name)
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{_oid(files[name])}"'}, files[name])

    do_HEAD = do_GET

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
