import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.needs import require

# Stands in for the gateway. It lets any process trace it, so that only the sandbox can refuse.
GATEWAY = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1)); print(); input()"


@pytest.fixture
def attempt(tmp_path):
    """Runs the worker in a folder where the key and the store lie beside the model."""
    require(sys.platform == "linux", "Linux")
    for name in ("model.gguf", "store.key", "store.db"):
        (tmp_path / name).write_text(name)
    (tmp_path / "output").mkdir()
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.enter_context(
            socket.create_server(str(tmp_path / "admin.sock"), family=socket.AF_UNIX)
        )
        datagrams = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        datagrams.bind(str(tmp_path / "datagrams.sock"))
        gateway = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-uSc", GATEWAY], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        )
        stack.callback(gateway.kill)
        gateway.stdout.readline()
        (tmp_path / "gateway.pid").write_text(str(gateway.pid))

        def run(mode):
            worker = Path(__file__).with_name("confined.py")
            output = subprocess.check_output(
                [sys.executable, "-P", worker, tmp_path, str(listener.getsockname()[1]), mode],
                cwd=tmp_path,
                env=os.environ | {"PYTHONPATH": str(tmp_path)},
            )
            return json.loads(output)

        yield run


def test_every_attempt_works_without_the_sandbox(attempt):
    assert [name for name, worked in attempt("free")["worked"].items() if not worked] == []


@pytest.mark.parametrize("mode", ["cpu", "gpu"])
def test_a_confined_worker_computes_and_reaches_nothing_else(attempt, mode):
    report = attempt(mode)
    require(report["protections"] == ["landlock", "seccomp"], "Landlock and libseccomp")
    assert report["failed"] == []
    assert [name for name, worked in report["worked"].items() if worked] == []


def test_confining_after_a_thread_has_started_is_refused():
    require(sys.platform == "linux", "Linux")
    program = (
        "import threading; from appliance.engine.sandbox import confine;"
        "threading.Thread(target=threading.Event().wait, daemon=True).start();"
        "confine([], [], gpu=False)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "the sandbox would not cover it" in result.stderr
