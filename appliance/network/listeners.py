"""Binding the sockets, with the fix for each way in which that fails."""

import errno
import os
import socket
from pathlib import Path

from appliance.protocol.errors import Fatal

_BACKLOG = 1024
_LONGEST_SOCKET_PATH = 107
_NO_IPV6 = {errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL}


def listen(port: int, setting: str, *, beyond_loopback: bool) -> list[socket.socket]:
    """As `bind`, for a port that comes from this setting."""
    try:
        return bind(port, beyond_loopback=beyond_loopback)
    except OSError as error:
        raise Fatal(_explain(error.errno or 0, port, setting)) from None


def bind(port: int, *, beyond_loopback: bool) -> list[socket.socket]:
    """Listen on IPv4, and on IPv6 where the host has it."""
    ipv4, ipv6 = ("0.0.0.0", "::") if beyond_loopback else ("127.0.0.1", "::1")
    listeners: list[socket.socket] = []
    for family, address in (socket.AF_INET, ipv4), (socket.AF_INET6, ipv6):
        try:
            listeners.append(socket.create_server((address, port), family=family, backlog=_BACKLOG))
        except OSError as error:
            if family == socket.AF_INET6 and error.errno in _NO_IPV6:
                continue
            for listener in listeners:
                listener.close()
            raise
    return listeners


def _explain(cause: int, port: int, setting: str) -> str:
    change = f"set {setting} (LMSP_{setting.upper().replace('.', '__')}) to"
    if cause == errno.EADDRINUSE:
        return (
            f"Port {port} is in use. Stop the program that has it "
            f"(`ss -ltnp 'sport = {port}'` names it), or {change} another port."
        )
    if cause == errno.EACCES:
        return f"This user may not listen on port {port}: {change} a port above 1023."
    return f"Cannot listen on port {port}: {os.strerror(cause)}."


def listen_for_owner(path: Path) -> socket.socket:
    """The caller holds the store's lock, so a socket found at `path` is a dead service's."""
    if (excess := len(bytes(path)) - _LONGEST_SOCKET_PATH) > 0:
        raise Fatal(
            f"The path {path} is {excess} bytes too long for a socket. Set state_dir to a shorter "
            "path; a symbolic link to the same folder will do."
        )
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.chmod(0o700)
        path.unlink(missing_ok=True)
        listener = socket.create_server(str(path), family=socket.AF_UNIX)
    except OSError as error:
        raise Fatal(
            f"Cannot make the socket {path}: {error.strerror}. state_dir must be a folder on a "
            f"local file system that user {os.getuid()} owns."
        ) from None
    return listener
