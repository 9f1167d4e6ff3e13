"""The announcement, as Avahi sees it."""

import re
import shutil
import socket
import subprocess
from dataclasses import dataclass
from ipaddress import ip_address
from unittest.mock import AsyncMock, Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from zeroconf import NotRunningException, Zeroconf, service_type_name

from appliance.network.announcing import Announcer, instance_name
from tests.network.visiting import BOX, DESCRIPTION, HTTP, PHONE, curl, latest_link, network_status
from tests.support.needs import require
from tests.support.service import wait_until


@dataclass
class Found:
    host: str
    address: str
    port: str
    text: str


class Avahi:
    """A daemon and its bus, in a host and with a /run of their own."""

    def __init__(self, host, folder):
        programs = "avahi-daemon", "avahi-browse", "dbus-daemon"
        require(all(map(shutil.which, programs)), ", ".join(programs))
        config, log = (folder / f"{host.namespace}.{kind}" for kind in ("conf", "log"))
        config.write_text(f"[server]\nuse-ipv6=no\nhost-name={host.namespace}\n")
        script = f"""
            mount -t tmpfs none /run && mkdir /run/dbus || exit
            dbus-daemon --system --nofork --nopidfile &
            until [ -S /run/dbus/system_bus_socket ]; do sleep 0.05; done
            exec avahi-daemon --file {config} --no-chroot --no-drop-root --no-rlimits
        """
        with log.open("w") as output:
            self._daemon = host.spawn("unshare", "--mount", "sh", "-c", script, stderr=output)
        wait_until(lambda: "startup complete" in log.read_text(), "Avahi")

    def browse(self):
        """What it can resolve, by instance name."""
        inside = ("nsenter", "--target", str(self._daemon.pid), "--mount", "--net")
        listing = subprocess.check_output((*inside, "avahi-browse", "-rpt", "_lmsp._tcp"))
        rows = [line.split(b";") for line in listing.splitlines() if line.startswith(b"=;eth0")]
        return {_unescaped(row[3]): Found(*map(bytes.decode, row[6:])) for row in rows}


def _unescaped(label):
    return re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1])]), label).decode()


@given(st.text(min_size=1, max_size=200), st.sampled_from(["", " (ABC123)"]))
def test_any_name_becomes_one_valid_label(name, suffix):
    label = instance_name(name, suffix)
    assert service_type_name(f"{label}._lmsp._tcp.local.") == "_lmsp._tcp.local."
    assert "." not in label
    assert label.endswith(suffix)


async def test_an_mdns_engine_that_does_not_start_is_a_fault_and_no_crash(monkeypatch):
    engine = AsyncMock(
        zeroconf=Mock(), **{"async_register_service.side_effect": NotRunningException}
    )
    monkeypatch.setattr("appliance.network.announcing.AsyncZeroconf", lambda **_: engine)
    announcer = Announcer("box", "box.local", 1, "svc_1")
    await announcer.follow([ip_address(BOX)])
    assert "did not start" in announcer.fault


@pytest.mark.slow
def test_it_announces_four_keys_beside_avahi_and_says_goodbye(lan, start, tmp_path):
    box, phone = lan.host(BOX), lan.host(PHONE)
    beside, across = Avahi(box, tmp_path), Avahi(phone, tmp_path)
    service = start(box, name="Чердак 屋根裏 v2.0")
    found = wait_until(across.browse)["Чердак 屋根裏 v2\N{ONE DOT LEADER}0"]
    service_id = curl(phone, HTTP + DESCRIPTION)[1]["service"]["id"]
    assert (found.address, found.port) == (BOX, "17832")
    assert set(found.text.split()) == {'"v=1"', f'"id={service_id}"', '"path=/"', '"auth=pairing"'}
    assert found.host == f"lmsp-{service_id[-8:].lower()}.local"
    assert list(wait_until(beside.browse).values()) == [found]
    service.stop()
    wait_until(lambda: not across.browse(), "the goodbye", seconds=20)
    assert "WARNING" not in service.log


@pytest.mark.slow
def test_it_announces_only_what_the_lan_can_reach_and_follows_changes(lan, start, tmp_path):
    box, avahi = lan.host(None), Avahi(lan.host(PHONE), tmp_path)
    box.ip("link", "add", "docker0", "up", "type", "veth", "peer", "name", "container")
    box.ip("link", "set", "container", "up")
    box.ip("address", "add", "172.17.0.1/16", "dev", "docker0")
    service = start(box)
    for address in BOX, "192.168.77.9":
        box.set_address(address)
        wait_until(lambda now=address: [each.address for each in avahi.browse().values()] == [now])
        assert network_status(service)["addresses"] == [address]
        assert address in latest_link(service).base
    assert list(avahi.browse()) == ["LMSP Appliance"]


@pytest.mark.slow
@pytest.mark.parametrize("at_once", [False, True])
def test_two_boxes_with_one_name_are_both_found(lan, start, tmp_path, at_once):
    first, second = lan.host(BOX), lan.host("192.168.77.4")
    elder = start(first)
    wait_until(lambda: "Announcing" in elder.log)
    if at_once:
        lan.cut_off(second)
    younger = start(second)
    wait_until(lambda: "Announcing" in younger.log)
    lan.reconnect(second)
    avahi = Avahi(lan.host(PHONE), tmp_path)
    wait_until(lambda: {each.address for each in avahi.browse().values()} == {BOX, second.address})
    assert at_once or avahi.browse()["LMSP Appliance"].address == BOX


@pytest.mark.slow
def test_a_taken_mdns_port_is_named_and_does_not_stop_the_service(lan, start):
    box = lan.host(BOX)
    with box.entered(), socket.socket(type=socket.SOCK_DGRAM) as selfish:
        selfish.bind(("", 5353))
        service = start(box)
        wait_until(lambda: "UDP port 5353" in service.log)
        assert "5353" in network_status(service)["announcing"]["fault"]
    wait_until(lambda: "Announcing" in service.log)
    assert service.log.count("Cannot announce") == 1


@pytest.mark.slow
def test_a_lan_with_only_ipv6_finds_the_box_and_a_vpn_is_not_announced(lan, start):
    box, phone = lan.host(None), lan.host(None)
    box.add_address("fd77::2/64")
    box.add_address("2001:db8::2/64")
    phone.add_address("fd77::3/64")
    box.ip("link", "add", "vpn", "up", "multicast", "off", "type", "veth", "peer", "name", "far")
    box.ip("link", "set", "far", "up")
    box.ip("address", "add", "100.64.0.2/32", "dev", "vpn")
    service = start(box)
    wait_until(lambda: "Announcing" in service.log)
    with phone.entered(), Zeroconf(interfaces=["fd77::3"]) as mdns:
        found = mdns.get_service_info(
            "_lmsp._tcp.local.", "LMSP Appliance._lmsp._tcp.local.", 20000
        )
    assert found.parsed_addresses() == ["fd77::2"]
    assert "100.64.0.2" in network_status(service)["certificate"]["hosts"]
