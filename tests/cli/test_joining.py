"""`discover`, `connect` and `disconnect`, and how the bridge gets its token."""

import json
import socket

import pytest

from appliance.cli import bridging
from appliance.client import Keyring
from appliance.protocol.pairing import PairingLink
from tests.support.laptop import Authority, link_of
from tests.support.service import free_port


@pytest.fixture
def box(stand_in, around):
    authority = Authority()
    service = stand_in(authority.context())
    service.replies["GET /authority.crt"] = authority.pem.encode()
    service.fingerprint = authority.fingerprint
    around.announced.append((service.address, service.id))
    return service


def test_discover_shows_what_was_found_and_by_which_way(lmsp, scripted, around, box):
    around.loopback.append(scripted.url)
    found = json.loads(lmsp("discover", "--json").out)
    assert [(one["address"], one["way"]) for one in found] == [
        (scripted.url, "loopback"),
        (box.address, "mdns"),
    ]
    assert lmsp("discover", "--url", scripted.url).out.split()[-2:] == ["address", "no"]


def test_a_bare_code_waits_for_the_fingerprint_to_be_confirmed(lmsp, box):
    for answer in b"n\n", b"\n", b"":
        assert box.fingerprint in lmsp("connect", "ABCDE-FGHJK", stdin=answer, status=1).err
    assert "not sent" in lmsp("connect", "ABCDE-FGHJK", "--fingerprint", "00", status=1).err
    assert not box.secrets
    lmsp("connect", "ABCDE-FGHJK", stdin=b"y\n")
    lmsp("connect", "ABCDE-FGHJK", "--fingerprint", box.fingerprint.upper())
    assert box.secrets == ["POST /hello"] * 2


def test_an_announced_service_without_tls_is_warned_of(lmsp, stand_in, around):
    service = stand_in()
    around.announced.append((service.address, service.id))
    assert "no encryption" in lmsp("connect", "ABCDE-FGHJK", status=1).err
    assert not service.secrets


def test_a_code_is_not_tried_on_one_of_several_services(lmsp, stand_in, around, box):
    second = stand_in(service_id="second")
    around.announced.append((second.address, second.id))
    assert "--service" in lmsp("connect", "ABCDE-FGHJK", stdin=b"y\n", status=1).err
    lmsp("connect", "ABCDE-FGHJK", "--service", "second", stdin=b"y\n")
    assert (box.secrets, second.secrets) == ([], ["POST /hello"])


def test_a_code_pairs_with_this_machine_and_disconnect_revokes(lmsp, scripted, around):
    around.loopback.append(scripted.url)
    code = PairingLink.parse(link_of(scripted)).code
    assert "as Study (user)" in lmsp("connect", code.lower(), "--name", "Study").out
    token = Keyring.default().choose().token
    lmsp("disconnect")
    assert scripted.http(token).get("/lmsp/v1/models").status_code == 401
    assert Keyring.default().all() == []


def test_a_link_that_the_shell_cut_says_so(lmsp, scripted):
    assert "quotes" in lmsp("connect", link_of(scripted).partition("&")[0], status=1).err


def test_of_two_paired_services_one_must_be_named(lmsp, scripted, stand_in):
    lmsp("connect", link_of(scripted))
    gone = stand_in().remembered()
    gone.close()
    assert "--service" in lmsp("models", status=1).err
    assert "scripted" in lmsp("models", "--service", "lmsp appliance").out
    assert "--forget" in lmsp("disconnect", "--service", "Other", status=1).err
    lmsp("disconnect", "--service", "Other", "--forget")
    assert "scripted" in lmsp("models").out


@pytest.fixture
def bridge(lmsp, monkeypatch, scripted):
    """Runs `lmsp bridge` up to where it would serve, and returns the device that it would be."""
    tokens = []

    async def serve(pairing, url, listeners, origins):
        tokens.append(pairing.token)
        for listener in listeners:
            listener.close()

    def run(*arguments, **options):
        lmsp("bridge", "--port", str(free_port()), *arguments, **options)
        return scripted.http(tokens[-1]).get("/lmsp/v1/devices/self").json()

    monkeypatch.setattr(bridging, "serve", serve)
    return run


def test_an_admins_bridge_is_a_user_of_its_own_and_outlasts_a_revocation(lmsp, bridge, scripted):
    lmsp("connect", link_of(scripted, "admin"))
    first = bridge()
    assert (first["role"], first["name"][:6]) == ("user", "bridge")
    assert bridge()["id"] == bridge(on=scripted)["id"] == first["id"]
    lmsp("revoke", first["id"])
    assert bridge(on=scripted)["id"] != first["id"]


def test_a_users_bridge_needs_its_own_link_once(lmsp, bridge, scripted):
    lmsp("connect", link_of(scripted))
    assert "token of its own" in lmsp("bridge", "--port", str(free_port()), status=1).err
    device = bridge(link_of(scripted))
    assert bridge()["id"] == device["id"] != Keyring.default().choose().device.id


def test_a_bridge_that_is_given_an_admins_link_keeps_no_admin(lmsp, bridge, scripted):
    def admins():
        listed = json.loads(lmsp("devices", "--json", on=scripted).out)
        return [device["id"] for device in listed if device["role"] == "admin"]

    before = admins()
    device = bridge(link_of(scripted, "admin"))
    assert (device["role"], admins()) == ("user", before)
    assert bridge()["id"] == device["id"]


def test_a_port_in_use_is_named_and_costs_no_code(lmsp, bridge, scripted):
    link = link_of(scripted)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"port {port}" in lmsp("bridge", link, "--port", port, status=1).err
    assert bridge(link)["role"] == "user"
