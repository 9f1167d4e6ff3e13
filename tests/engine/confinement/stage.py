"""Runs `worker.py` where a key and a store lie beside the model, and a gateway and sockets wait.

It needs only the standard library, so it runs in the image too. Argument: `free`, `cpu` or `gpu`.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

# Stands in for the gateway. It lets any process trace it, so that only the sandbox can refuse.
GATEWAY = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1)); print(); input()"

with ExitStack() as stack:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for name in ("model.gguf", "store.key", "store.db"):
        (folder / name).write_text(name)
    (folder / "output").mkdir()
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    stack.enter_context(socket.create_server(str(folder / "admin.sock"), family=socket.AF_UNIX))
    datagrams = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    datagrams.bind(str(folder / "datagrams.sock"))
    gateway = stack.enter_context(
        subprocess.Popen(
            [sys.executable, "-uSc", GATEWAY], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
    )
    stack.callback(gateway.kill)
    gateway.stdout.readline()
    (folder / "gateway.pid").write_text(str(gateway.pid))
    worker = Path(__file__).with_name("worker.py")
    subprocess.run(
        [sys.executable, "-P", worker, folder, str(listener.getsockname()[1]), sys.argv[1]],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder)},
        check=True,
    )
