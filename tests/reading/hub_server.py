"""Enough of the Hugging Face Hub, on loopback, for huggingface_hub to list, download and stream a dataset.

The routes, headers and errors are those that huggingface_hub's own source asks for and reads. As on the Hub, small text
files are served directly, and the others by a redirect to a signed URL on another host.
"""

import hashlib
import json
import re
import threading
import time
from contextlib import suppress
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

import huggingface_hub

REPOSITORY = "owner/painted"
SIGNATURE = "Signature=lapses-in-an-hour"
_IN_GIT = (".json", ".jsonl", ".txt", ".csv", ".md", ".gitattributes")


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler, hub):
        super().__init__(("127.0.0.1", 0), handler)
        self.address, self.hub = f"http://127.0.0.1:{self.server_port}", hub
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # a client that was killed


class Hub:
    def __init__(self):
        self.revisions = {}  # by name and by commit: the commit, and its files
        self.contents = {}  # by SHA-256: the path and the bytes
        self.log = []  # each request's method and path, on either host
        self.downloaded = []  # the path of each file from which bytes were sent
        self.failures = {}  # by part of a path: how it is answered first. A status, one with headers, or "cut"
        self.token = None  # that makes the repository private
        self.tokens_elsewhere = 0  # requests to the other host that carried one
        self.signature, self.page_size, self.delay_s = SIGNATURE, 1000, 0
        self._trees = {}
        self._hub, self.files_host = _Server(_HubHandler, self), _Server(_FilesHandler, self)
        self.address = self._hub.address

    @property
    def requests(self):
        return len(self.log)

    def publish(self, revision, root):
        paths = (path for path in root.rglob("*") if path.is_file())
        return self.publish_files(revision, {path.relative_to(root).as_posix(): path.read_bytes() for path in paths})

    def publish_files(self, revision, files):
        commit = hashlib.sha1(repr([(name, _oid(files[name])) for name in sorted(files)]).encode()).hexdigest()
        self.revisions[revision] = self.revisions[commit] = commit, files
        return commit

    def tree(self, revision, folder):
        commit, files = self.revisions[revision]
        if (commit, folder) not in self._trees:
            names = sorted(name for name in files if name.startswith(folder and f"{folder}/"))
            folders = sorted({name.rpartition("/")[0] for name in names} - {folder})
            self._trees[commit, folder] = [
                *({"type": "directory", "path": name, "size": 0, "oid": "0" * 40} for name in folders),
                *({"type": "file", "path": name, "size": len(files[name]), "oid": _oid(files[name])} for name in names),
            ]
        return self._trees[commit, folder]

    def close(self):
        for server in (self._hub, self.files_host):
            server.shutdown()
            server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, self._is_cut = self.server.hub, False
        hub.log.append((self.command, unquote(self.path)))
        time.sleep(hub.delay_s)
        for part, failures in hub.failures.items():
            with suppress(IndexError):
                if part in unquote(self.path) and (failure := failures.pop()) != "cut":
                    return self._answer(*(failure if isinstance(failure, tuple) else (failure, {})))
                self._is_cut |= part in unquote(self.path)
        return self.route(hub, urlsplit(self.path))

    do_HEAD = do_GET

    def _file(self, name, content, headers):
        if self.command == "GET":
            self.server.hub.downloaded.append(name)
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self._answer(200, headers, content)
        start, last = int(asked[1]), min(int(asked[2] or len(content)), len(content) - 1)
        headers |= {"Content-Range": f"bytes {start}-{last}/{len(content)}"}
        return self._answer(206, headers, content[start : last + 1])

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if self._is_cut else body)

    def log_message(self, *_):
        pass


class _HubHandler(_Handler):
    def route(self, hub, url):
        route = re.fullmatch(r"(?:/api)?/datasets/(.+?)/(resolve|tree)/([^/]+)/?(.*)", url.path)
        if hub.token and (sent := self.headers.get("Authorization")) != f"Bearer {hub.token}":
            reason = "Invalid credentials in Authorization header" if sent else "Invalid username or password."
            return self._answer(401, {"X-Error-Message": reason})
        if not route or route[1] != REPOSITORY:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        if (revision := unquote(route[3])) not in hub.revisions:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        (commit, files), name = hub.revisions[revision], unquote(route[4])
        if route[2] == "tree" and ((tree := hub.tree(revision, name)) or not name):
            stop = (start := int(parse_qs(url.query).get("cursor", [0])[0])) + hub.page_size
            link = {"Link": f'<{hub.address}{url.path}?recursive=true&cursor={stop}>; rel="next"'}
            return self._answer(200, link if stop < len(tree) else {}, json.dumps(tree[start:stop]).encode())
        if route[2] == "tree" or name not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if name.endswith(_IN_GIT):
            return self._file(name, files[name], {"X-Repo-Commit": commit, "ETag": f'"{_oid(files[name])}"'})
        hub.contents[key := hashlib.sha256(files[name]).hexdigest()] = name, files[name]
        location = f"{hub.files_host.address}/{key}/{quote(name)}?{hub.signature}"
        linked = {"X-Linked-ETag": f'"{key}"', "X-Linked-Size": str(len(files[name]))}
        return self._answer(302, {"X-Repo-Commit": commit, "Location": location, **linked})


class _FilesHandler(_Handler):
    def route(self, hub, url):
        hub.tokens_elsewhere += "Authorization" in self.headers
        if url.query != hub.signature:
            return self._answer(403, {})
        key = url.path.split("/")[1]
        return self._file(*hub.contents[key], {"ETag": f'"{key}"'})


@lru_cache(maxsize=256)  # a benchmark publishes the same few contents under many names
def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def forget_connections():
    """Sessions keep the settings that they were made with."""
    (getattr(huggingface_hub, "close_session", None) or huggingface_hub.utils.reset_sessions)()
