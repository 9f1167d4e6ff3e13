"""A live `lmsp serve` with a port and folders of its own."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx2

ROOT = Path(__file__).parents[2]
LMSP = (sys.executable, "-m", "appliance.cli")
SCRIPTED = (sys.executable, "-m", "tests.support.scripted")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what="the condition", seconds=60):
    """Returns the first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return value


def events(reply):
    """The id and the data of each server-sent event of an LMSP stream."""
    rest = b""
    for chunk in reply.iter_bytes():
        *blocks, rest = (rest + chunk).split(b"\n\n")
        for block in blocks:
            if not block.startswith(b":"):
                fields = dict(line.split(b": ", 1) for line in block.split(b"\n"))
                data = json.loads(fields[b"data"])
                assert data["type"] == fields[b"event"].decode()
                yield int(fields[b"id"]), data


def text_in(numbered):
    return "".join(e["delta"] for _, e in numbered if e["type"] == "response.output_text.delta")


class Service:
    """`prefix` runs the service and the commands under another, such as `ip netns exec NAME`."""

    def __init__(self, folder, *, scripted=False, models=(), config="", env=None, prefix=()):
        self.folder = Path(folder)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.state_dir = self.folder / "state"
        self.models_dir = self.folder / "models"
        self.key_file = self.folder / "key" / "store.key"
        self.config_file = self.folder / "lmsp.toml"
        self.models_dir.mkdir(parents=True, exist_ok=True)
        self.config_file.write_text(config)
        for model in models:
            (self.models_dir / model.name).symlink_to(model)
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith("LMSP_") or "ENGINE__" in k},
            "LMSP_CONFIG": str(self.config_file),
            "LMSP_PORT": str(self.port),
            "LMSP_STATE_DIR": str(self.state_dir),
            "LMSP_MODELS_DIR": str(self.models_dir),
            "LMSP_KEY_FILE": str(self.key_file),
            "XDG_CONFIG_HOME": str(self.folder / "home"),
            **(env or {}),
        }
        self.prefix = tuple(prefix)
        self.command = (*self.prefix, *(SCRIPTED if scripted else (*LMSP, "serve")))
        self.process = None
        self._log_file = self.folder / "service.log"
        self._clients = []

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        for client in self._clients:
            client.close()
        self.stop()

    @property
    def log(self):
        return self._log_file.read_text(errors="replace") if self._log_file.exists() else ""

    def launch(self):
        """Start it without waiting."""
        with self._log_file.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, cwd=ROOT, stdout=log, stderr=log, process_group=0
            )
        return self

    def start(self):
        seen = len(self.log)
        self.launch()

        def serving():
            assert self.process.poll() is None, f"the service ended:\n{self.log[seen:]}"
            return "serving" in self.log[seen:]

        wait_until(serving, "the service to start")
        return self

    def refused_start(self):
        """Start a service that is expected not to. Returns the last line of its log."""
        self.launch()
        try:
            assert self.process.wait(60) == 78, self.log
        finally:
            self.kill()
        return self.log.splitlines()[-1]

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            try:
                assert self.process.wait(30) == 0, self.log
            finally:
                self.kill()

    def kill(self):
        """kill -9 of the gateway and its workers."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def lmsp(self, *arguments, check=True, **options):
        done = subprocess.run(
            (*self.prefix, *LMSP, *map(str, arguments)),
            env=self.env,
            capture_output=True,
            text=True,
            **options,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def pairing_code(self):
        """The latest in the log."""
        return wait_until(lambda: re.findall(r"Pairing code: (\S+)", self.log), "a code")[-1]

    def owner(self):
        """A client on the owner-only socket."""
        # Verifying would load every public authority, for each token that a test asks for.
        path = self.state_dir / "run" / "admin.sock"
        transport = httpx2.HTTPTransport(uds=str(path), verify=False)
        return self._client(base_url="http://localhost", transport=transport)

    def token(self, name="test", *, admin=False):
        role = "admin" if admin else "user"
        with self.owner() as owner:
            reply = owner.post("/lmsp/v1/devices", json={"name": name, "role": role})
        assert reply.status_code == 201, reply.text
        return reply.json()["token"]

    def http(self, token=None):
        """A client on the loopback port, with this token or with none."""
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return self._client(base_url=self.url, headers=headers, verify=False)

    def device(self, *, admin=False):
        """A client with the token of a new device."""
        return self.http(self.token(admin=admin))

    def _client(self, **options):
        self._clients.append(httpx2.Client(timeout=240, trust_env=False, **options))
        return self._clients[-1]
