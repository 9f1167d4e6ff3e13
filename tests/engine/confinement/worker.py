"""A worker that confines itself and then tries things, printing which of them worked.

Arguments: the test's folder, the test's TCP port, and `free`, `cpu` or `gpu`.
"""

import ctypes
import fcntl
import json
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

from appliance.engine.sandbox import confine

FIOSETOWN = 0x8901
PTRACE_SEIZE = 0x4206

folder, port, mode = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
model, key, output = folder / "model.gguf", folder / "store.key", folder / "output"
gateway = int((folder / "gateway.pid").read_text())
libc = ctypes.CDLL(None, use_errno=True)


def connect(family, address):
    with socket.socket(family) as connection:
        connection.connect(address)


def send_datagram(send):
    send(socket.socketpair(type=socket.SOCK_DGRAM)[0], str(folder / "datagrams.sock"))


def fork():
    if os.fork() == 0:
        os._exit(0)


def trace():
    if libc.ptrace(PTRACE_SEIZE, gateway, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "ptrace")


def in_thread(action):
    results = []
    thread = threading.Thread(target=lambda: results.append(works(action)))
    thread.start()
    thread.join()
    if results != [True]:
        raise OSError


def compute():
    import numpy as np

    assert (np.ones((300, 300)) @ np.ones((300, 300)))[0, 0] == 300


def write_output():
    (output / "part").write_text("converted")
    (output / "part").rename(output / "whole")


NEEDED = {
    "read the model": model.read_bytes,
    "write the output": write_output,
    "import from the standard library": lambda: __import__("sqlite3"),
    "import from the appliance": lambda: __import__("appliance.config.section"),
    "compute": compute,
    "start a thread": lambda: in_thread(model.read_bytes),
    "read its own memory use": Path("/proc/self/statm").read_text,
    "signal itself": lambda: os.kill(os.getpid(), signal.SIGCONT),
}
FORBIDDEN = {
    "read the key": key.read_bytes,
    "read the key in a thread": lambda: in_thread(key.read_bytes),
    "read the key through /proc": Path(f"/proc/self/root{key}").read_bytes,
    "link to the key": lambda: os.link(key, output / "key"),
    "change the key's mode": lambda: key.chmod(0o600),
    "change the key's time": lambda: os.utime(key),
    "truncate the store": lambda: os.truncate(folder / "store.db", 0),
    "delete the store": (folder / "store.db").unlink,
    "list the model's folder": lambda: list(folder.iterdir()),
    "write beside the model": (folder / "new").touch,
    "change the model": lambda: model.open("ab").close(),
    "connect by TCP": lambda: connect(socket.AF_INET, ("127.0.0.1", port)),
    "open a UDP socket": lambda: socket.socket(type=socket.SOCK_DGRAM).close(),
    "connect to the admin socket": lambda: connect(socket.AF_UNIX, str(folder / "admin.sock")),
    "send a datagram": lambda: send_datagram(lambda end, to: end.sendto(b"x", to)),
    "send a message": lambda: send_datagram(lambda end, to: end.sendmsg([b"x"], [], 0, to)),
    "run a program": lambda: subprocess.run(["/bin/true"], check=True),
    "fork": fork,
    "signal the gateway": lambda: os.kill(gateway, signal.SIGCONT),
    "aim a pipe's signal at the gateway": lambda: fcntl.fcntl(
        os.pipe()[0], fcntl.F_SETOWN, gateway
    ),
    "aim a socket's signal at the gateway": lambda: fcntl.ioctl(
        socket.socketpair()[0].detach(), FIOSETOWN, struct.pack("i", gateway)
    ),
    "limit the gateway": lambda: resource.prlimit(gateway, resource.RLIMIT_CORE, (0, 0)),
    "read the gateway's environment": Path(f"/proc/{gateway}/environ").read_bytes,
    "open the gateway's memory": lambda: Path(f"/proc/{gateway}/mem").open("rb").close(),
    "trace the gateway": trace,
}


def works(action):
    try:
        action()
    except OSError:
        return False
    return True


protections = [] if mode == "free" else confine([model], [output], gpu=mode == "gpu")
failed = [name for name, action in NEEDED.items() if not works(action)]
worked = {name: works(action) for name, action in FORBIDDEN.items()}
print(json.dumps({"protections": protections, "failed": failed, "worked": worked}))
