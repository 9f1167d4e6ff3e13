"""Asks the service whether it is alive. As a program, it takes the admin socket's path.

An image runs it twice a minute, so it loads no settings and no HTTP library. The admin socket,
unlike a port on the host's network, cannot belong to another service.
"""

import socket
import sys

_TIMEOUT_SECONDS = 4


def answers(admin_socket: str) -> bool:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT_SECONDS)
            connection.connect(admin_socket)
            connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n")
            connection.sendall(b"Connection: close\r\n\r\n")
            with connection.makefile("rb") as reply:
                return reply.read().startswith(b"HTTP/1.1 200")
    except OSError:
        return False


if __name__ == "__main__" and not answers(sys.argv[1]):
    sys.exit(f"The service does not answer on {sys.argv[1]}.")
