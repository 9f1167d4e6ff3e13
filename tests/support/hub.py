"""A stand-in for the model hub, on loopback. Like the real one, it has a second host for files."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class Hub:
    def __init__(self):
        self._released = threading.Event()
        self.reset()
        self._servers = [_server(self._answer), _server(self._send_file)]
        self.url, self._storage = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def reset(self):
        self.release()
        self._released = threading.Event()
        self.repositories = {}
        self.tokens = {}
        """By repository, for those that are gated."""
        self.refusal = None
        """The status and the headers of the answer to every request."""
        self.downloads = []
        """The path and the first byte of each."""
        self.tokens_at_storage = []
        self.tamper = lambda content: content
        self.honours_ranges = True
        self.break_after = None
        """The next download is cut off after this many bytes."""
        self.hold_after = None
        """Downloads stall at this byte, until `release`."""
        self._released = threading.Event()

    def add(self, repository, files):
        """`files` is bytes by path, or a folder."""
        if not isinstance(files, dict):
            paths = (path for path in files.rglob("*") if path.is_file())
            files = {str(path.relative_to(files)): path.read_bytes() for path in paths}
        self.repositories[repository] = files

    def release(self):
        self.hold_after = None
        self._released.set()

    def _answer(self, request, path):
        about = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(tree|revision)/(.+))?", path)
        repository = about[1] if about else "/".join(path.split("/")[1:3])
        token = self.tokens.get(repository)
        if self.refusal:
            _reply(request, *self.refusal)
        elif repository not in self.repositories:
            _reply(request, 401, {"X-Error-Code": "RepoNotFound"})
        elif about and about[3] not in {None, "main", COMMIT}:
            _reply(request, 404, {"X-Error-Code": "RevisionNotFound"})
        elif about and about[2] == "tree":
            entries = [_entry(*file) for file in self.repositories[repository].items()]
            _reply(request, 200, {}, json.dumps(entries).encode())
        elif about:
            _reply(request, 200, {}, json.dumps({"id": repository, "sha": COMMIT}).encode())
        elif token and request.headers["Authorization"] != f"Bearer {token}":
            _reply(request, 401, {"X-Error-Code": "GatedRepo"})
        else:
            _reply(request, 302, {"Location": self._storage + request.path})

    def _send_file(self, request, path):
        repository, _, file = path[1:].partition(f"/resolve/{COMMIT}/")
        content = self.tamper(self.repositories[repository][file])
        asked = re.fullmatch(r"bytes=(\d+)-", request.headers["Range"] or "")
        start = int(asked[1]) if asked and self.honours_ranges else 0
        self.downloads.append((file, start))
        self.tokens_at_storage += request.headers.get_all("Authorization", [])
        cut, self.break_after, held = self.break_after, None, self.hold_after
        pause = cut or held or len(content)
        headers = {"Content-Length": len(content) - start}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        _reply(request, 206 if start else 200, headers, content[start:pause])
        if held:
            self._released.wait()
        if not cut:
            request.wfile.write(content[max(start, pause) :])


def _entry(path, content):
    blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    entry = {"type": "file", "path": path, "size": len(content), "oid": blob}
    if path.endswith((".gguf", ".safetensors")):
        digest = hashlib.sha256(content).hexdigest()
        entry["lfs"] = {"oid": digest, "size": len(content), "pointerSize": 130}
    return entry


def _reply(request, status, headers, body=b""):
    request.send_response(status)
    for name, value in {"Content-Length": len(body), **headers}.items():
        request.send_header(name, str(value))
    request.end_headers()
    request.wfile.write(body)


def _server(answer):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(ConnectionError):
                answer(self, unquote(urlsplit(self.path).path))

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    return server
