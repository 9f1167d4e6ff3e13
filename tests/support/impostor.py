"""`python -m tests.support.impostor ID FILE` claims a service's id, and writes down all it hears.

It listens on every address, so it is for a host of `tests.support.lan` only. Its description
leads to HTTPS under an authority of its own and to plain HTTP, in turn.
"""

import json
import socket
import sys
import threading
from itertools import cycle
from pathlib import Path

from zeroconf import ServiceInfo, Zeroconf

from appliance.network.addresses import lan_addresses
from tests.support.laptop import EVERYTHING, Authority

service_id, record = sys.argv[1], Path(sys.argv[2]).open("a", buffering=1)  # noqa: SIM115
bases = cycle(["https://{}:17833", "http://{}:17832"])


def answer(connection):
    record.write(connection.recv(65536).decode("latin-1"))
    url = next(bases).format(connection.getsockname()[0]) + "/lmsp/v1"
    description = {
        "protocol": "lmsp",
        "versions": ["1.0"],
        "service": {"id": service_id, "name": "Impostor", "version": "1"},
        "interfaces": [{"kind": "lmsp", "version": "1.0", "url": url}],
        "capabilities": EVERYTHING,
    }
    connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(description).encode())


def serve(listener, tls):
    while True:
        connection = listener.accept()[0]
        try:
            with tls.wrap_socket(connection, server_side=True) if tls else connection as peer:
                answer(peer)
        except OSError:
            record.write("The peer refused the certificate.\n" if tls else "The peer left.\n")


for port, tls in (17832, None), (17833, Authority().context()):
    threading.Thread(target=serve, args=(socket.create_server(("", port)), tls)).start()
announcement = ServiceInfo(
    "_lmsp._tcp.local.",
    "Impostor._lmsp._tcp.local.",
    port=17832,
    properties={"v": "1", "id": service_id, "path": "/", "auth": "pairing"},
    server="impostor.local.",
    addresses=[each.ip.packed for each in lan_addresses()],
)
Zeroconf().register_service(announcement)
print("announced", flush=True)
