"""Fixtures for the client's side: a home folder, the command in this process, and stand-ins."""

import io
import json
import os
import sys
import threading
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from appliance import cli
from appliance.client import Keyring, Pairing, discovery, mdns
from appliance.client.trust import Trust
from appliance.network import issuing
from appliance.network.tls import server_context

TOKEN = "secret-token"
DEVICE = {"id": "d1", "name": "laptop", "role": "user", "created_at": "2027-01-01T00:00:00Z"}
EVERYTHING = dict.fromkeys(
    ["streaming", "tasks", "event_resume", "conversations", "model_management"], True
)


@dataclass
class Surroundings:
    """What discovery finds: the loopback addresses to ask, and each announced address and id."""

    loopback: list
    announced: list


@pytest.fixture(autouse=True)
def around(monkeypatch, tmp_path):
    """Keeps a test from the user's own files, from the default port and from the network."""
    surroundings = Surroundings([], [])

    @asynccontextmanager
    async def browsing(confirm):
        for announcement in surroundings.announced:
            await confirm(*announcement)
        yield

    async def next_found(queue, deadline):
        return None if queue.empty() else queue.get_nowait()

    monkeypatch.setattr(discovery, "LOOPBACK", surroundings.loopback)
    monkeypatch.setattr(discovery, "_next", next_found)
    monkeypatch.setattr(mdns, "browsing", browsing)
    for name in [name for name in os.environ if name.startswith("LMSP_") and "__" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LMSP_STATE_DIR", str(tmp_path / "no-state"))
    return surroundings


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def lmsp(monkeypatch, capsys):
    """Runs the command. `on` is the service whose machine it runs on; by default, a laptop."""

    def run(*arguments, on=None, stdin=b"", status=0, env=None):
        with monkeypatch.context() as patch:
            if on:
                patch.setenv("LMSP_STATE_DIR", str(on.state_dir))
                patch.setenv("LMSP_PORT", str(on.port))
            for name, value in (env or {}).items():
                patch.setenv(name, value)
            patch.setattr(sys, "argv", ["lmsp", *arguments])
            patch.setattr(sys, "excepthook", sys.excepthook)
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
            with pytest.raises(SystemExit) as ended:
                cli.main()
        outcome = Outcome(ended.value.code, *capsys.readouterr())
        assert outcome.status == status, outcome
        return outcome

    return run


def link_of(service, role="user"):
    reply = service.owner().post("/lmsp/v1/pairing-codes", json={"role": role})
    return reply.json()["link"]


class Authority:
    def __init__(self, *hosts):
        self._key = issuing.new_key()
        certificate = issuing.issue_authority(self._key, "test", ["localhost", *hosts])
        self.pem = certificate.public_bytes(Encoding.PEM).decode()
        self.fingerprint = issuing.key_fingerprint(certificate)

    def context(self, host="localhost"):
        key = issuing.new_key()
        leaf = issuing.issue_leaf(key, self._key, "test", [host], datetime.now(UTC))
        return server_context(
            leaf.public_bytes(Encoding.PEM),
            key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        )


class StandIn:
    """Another maker's service, or an impostor: its own id and paths, and a record of requests.

    `replies` maps "METHOD PATH" to JSON, to bytes, to (status, headers, body), to None, which
    hangs up, or to a function that takes the request and gives one of these.
    """

    def __init__(self, tls=None, service_id="any id/../at all", root=""):
        self.requests = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.origin = f"http{'s' if tls else ''}://127.0.0.1:{self._server.server_port}"
        self.address = self.origin + root
        self.id = service_id
        self.description = {
            "protocol": "lmsp",
            "versions": ["1.0"],
            "service": {"id": service_id, "name": "Other", "version": "9"},
            "interfaces": [{"kind": "lmsp", "version": "1.0", "url": f"{self.origin}/x"}],
            "capabilities": dict(EVERYTHING),
            "authentication": {"type": "bearer", "pairing_url": f"{self.origin}/hello"},
        }
        self.replies = {
            f"GET {root}/.well-known/lmsp.json": self.description,
            "POST /hello": {"token": TOKEN, "device": DEVICE, "service_id": service_id},
            "GET /x/models": {"data": []},
        }
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def remembered(self, trust=None):
        """As if it had been paired."""
        pairing = Pairing(
            service_id=self.id,
            service_name="Other",
            token=TOKEN,
            device=DEVICE,
            trust=trust or Trust(host="127.0.0.1", tls=False),
            last_seen=self.address,
        )
        Keyring.default().save(pairing)
        return self

    @property
    def secrets(self):
        """The requests that held a token or a body."""
        return [one.line for one in self.requests if one.body or "authorization" in one.headers]


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        self.line = f"{self.command} {self.path}"
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.stand_in.requests.append(self)
        reply = self.server.stand_in.replies.get(self.line, (404, {}, b"<h1>No</h1>"))
        if (reply := reply(self) if callable(reply) else reply) is None:
            return
        status, headers, body = reply if isinstance(reply, tuple) else (200, {}, reply)
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    do_GET = do_POST = do_DELETE = _answer  # noqa: N815

    def log_message(self, *_): ...


@pytest.fixture
def stand_in():
    with ExitStack() as stack:

        def make(*arguments, **options):
            made = StandIn(*arguments, **options)
            stack.callback(made.close)
            return made

        yield make
