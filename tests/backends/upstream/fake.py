"""A server that sends what a test tells it to, for what no real one can be made to send."""

import ctypes
import json
import socket
import struct
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

CHAT = "/v1/chat/completions"
DONE = b"data: [DONE]\n\n"
# Steps of a reply, beside bytes to send and an event to wait for.
DROP, HANG = "close the connection", "wait until the client leaves"
VANISH = "drop every packet of this connection from now on"
_SO_ATTACH_FILTER = 26
# A packet filter of one instruction, "keep 0 bytes".
_KEEP_NOTHING = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))


def chunk(finish_reason=None, **delta):
    choice = {"delta": delta, "finish_reason": finish_reason}
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}, ensure_ascii=False).encode()


def says(*words):
    return [*(chunk(content=word) for word in words), chunk("stop") + DONE]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        fake = self.server.fake
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        path = self.path.partition("?")[0]
        seen = SimpleNamespace(path=path, body=body, headers=self.headers, peer=self.client_address)
        seen.left = False
        fake.requests.append(seen)
        reply = fake.replies.get(path, (404, {}))
        reply = reply(body) if callable(reply) else reply
        status, steps = reply if isinstance(reply, tuple) else (200, reply)
        with suppress(OSError):
            self._send(status, [json.dumps(steps).encode()] if isinstance(steps, dict) else steps)
        seen.left = True

    def do_POST(self):
        self.do_GET()

    def _send(self, status, steps):
        head = b"HTTP/1.1 %d X\r\nTransfer-Encoding: chunked\r\nLocation: /moved\r\n\r\n" % status
        for step in steps:
            if isinstance(step, threading.Event):
                step.wait(60)
            elif step == VANISH:
                program = struct.pack("HP", 1, ctypes.addressof(_KEEP_NOTHING))
                self.connection.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
            elif step in (DROP, HANG):
                self.close_connection = True
                self.rfile.read(step == HANG)
                return
            else:
                self.wfile.write(b"%b%x\r\n%b\r\n" % (head, len(step), step))
                head = b""
        self.wfile.write(head + b"0\r\n\r\n")

    def log_message(self, *_): ...


class Fake:
    """A reply is a dict to send as JSON or a list of steps, with a status before it or not.

    It may also be a function that makes one from the request's body.
    """

    def __init__(self, tls=None):
        self.requests = []
        self.replies = {"/v1/models": {"data": [{"id": "m"}]}, CHAT: says("Hello")}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.fake = self
        self._server.handle_error = lambda *_: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def settings(self, **more):
        return {"name": "up", "kind": "openai", "url": self.url} | more

    def asked(self, path=CHAT):
        return [request for request in self.requests if request.path == path]
