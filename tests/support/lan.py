"""A LAN of network namespaces. Nothing in it can reach, or be reached from, the real network."""

import ctypes
import os
import secrets
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.needs import require
from tests.support.service import wait_until

_CLONE_NEWNET = 0x40000000


def _ip(*arguments):
    done = subprocess.run(["ip", *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"ip {' '.join(arguments)}: {done.stderr}"


def _join(namespace_file):
    if ctypes.CDLL(None, use_errno=True).setns(namespace_file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")


class Host:
    """A machine with loopback and one interface, `eth0`."""

    def __init__(self, namespace, cleanup):
        self.namespace = namespace
        self.path = Path("/run/netns", namespace)
        """For `podman run --network=ns:PATH`."""
        self.address = None
        self._cleanup = cleanup

    def ip(self, *arguments):
        _ip("-n", self.namespace, *arguments)

    def set_address(self, address):
        """Replace the IPv4 address, as a new lease would. None leaves the host without one."""
        self.ip("-4", "address", "flush", "dev", "eth0")
        if address:
            self.add_address(f"{address}/24")
        self.address = address

    def add_address(self, with_prefix):
        at_once = ["nodad"] if ":" in with_prefix else []
        self.ip("address", "add", with_prefix, "dev", "eth0", *at_once)

    def command(self, *command):
        return ["ip", "netns", "exec", self.namespace, *map(str, command)]

    def run(self, *command, **options):
        """Like `subprocess.run`, with the output captured as text."""
        options = {"capture_output": True, "text": True, "timeout": 90} | options
        return subprocess.run(self.command(*command), check=options.pop("check", False), **options)

    def spawn(self, *command, **options):
        """Like `subprocess.Popen`. The process and its children end with the LAN."""
        process = subprocess.Popen(self.command(*command), start_new_session=True, **options)
        self._cleanup.callback(_end, process)
        return process

    @contextmanager
    def entered(self):
        """Put this thread in the host. The sockets, threads and processes it makes stay there."""
        with Path("/proc/thread-self/ns/net").open() as outside, self.path.open() as inside:
            _join(inside)
            try:
                yield self
            finally:
                _join(outside)


def _end(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


class Lan(ExitStack):
    """`with Lan() as lan: box = lan.host("192.168.77.2")`. Several can exist at once."""

    def __enter__(self):
        require(shutil.which("ip"), "the ip command (iproute2)")
        self._prefix = f"lmsp-{secrets.token_hex(4)}"
        self._hosts = 0
        made = subprocess.run(
            ["ip", "netns", "add", self._prefix], capture_output=True, check=False
        )
        require(made.returncode == 0, "the right to make network namespaces (root)")
        self.callback(_ip, "netns", "delete", self._prefix)
        self._switch("link", "add", "switch", "up", "type", "bridge", "mcast_snooping", "0")
        return self

    def _switch(self, *arguments):
        _ip("-n", self._prefix, *arguments)

    def host(self, address):
        """A new host on the switch, in a /24. `address` may be None."""
        self._hosts += 1
        host = Host(f"{self._prefix}-{self._hosts}", self)
        _ip("netns", "add", host.namespace)
        self.callback(_ip, "netns", "delete", host.namespace)
        self._switch(
            *("link", "add", _port(host), "up", "master", "switch", "type", "veth"),
            *("peer", "name", "eth0", "netns", host.namespace),
        )
        host.ip("link", "set", "lo", "up")
        host.ip("link", "set", "eth0", "up")
        host.set_address(address)
        # The kernel may take up to a second to notice a new link.
        wait_until(lambda: "state UP" in host.run("ip", "link", "show", "eth0").stdout)
        return host

    def cut_off(self, host):
        """Drop all of a host's traffic, without its interface going down."""
        self._switch("link", "set", _port(host), "nomaster")

    def reconnect(self, host):
        self._switch("link", "set", _port(host), "master", "switch")


def _port(host):
    return f"port{host.namespace.rpartition('-')[2]}"
