"""Each shipped profile starts, and opens what it says and no more. test_lan.py runs lan.toml."""

import re
import tomllib
from typing import get_args

import pytest
from pydantic import BaseModel

from appliance.config import Settings
from tests.network.visiting import BOX, DESCRIPTION, HTTP, PHONE, curl, latest_link, urls_in
from tests.support.container import Container
from tests.support.service import ROOT, wait_until

LOOPBACK = "http://127.0.0.1:17832"
EXPLAINED = (ROOT / "firmware-like-config" / "loopback.toml").read_text()


def listening(host):
    sockets = host.run("ss", "-Hltun").stdout.splitlines()
    return {line.split()[4] for line in sockets}


def tables_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [table for inner in get_args(annotation) for table in tables_in(inner)]


def keys_of(shape):
    for name, field in shape.model_fields.items():
        nested = [
            f"{name}.{key}" for table in tables_in(field.annotation) for key in keys_of(table)
        ]
        yield from nested or [name]


def keys_set_in(value):
    if isinstance(value, BaseModel):
        for name in value.model_fields_set:
            nested = [f"{name}.{key}" for key in keys_set_in(getattr(value, name))]
            yield from nested or [name]
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from keys_set_in(each)


def test_the_loopback_profile_is_the_defaults():
    assert Settings.model_validate(tomllib.loads(EXPLAINED)).model_dump() == Settings().model_dump()


def test_the_loopback_profile_shows_every_key_with_a_valid_value():
    uncommented = re.sub(r"^# (?=\[.*\]$|\w+ = )", "", EXPLAINED, flags=re.MULTILINE)
    shown = Settings.model_validate(tomllib.loads(uncommented))
    assert set(keys_of(Settings)) - set(keys_set_in(shown)) == set()


@pytest.mark.slow
def test_by_default_a_second_host_sees_and_reaches_nothing(lan, start):
    box, phone = lan.host(BOX), lan.host(PHONE)
    service = start(box, "loopback")
    assert curl(box, LOOPBACK + DESCRIPTION)[0] == 200
    assert curl(phone, HTTP + DESCRIPTION)[0] == 0
    assert listening(box) == {"127.0.0.1:17832", "[::1]:17832"}
    link = latest_link(service)
    assert (link.base, link.fingerprint) == (LOOPBACK, None)
    wait_until(lambda: "A phone cannot use this link" in service.log)


@pytest.mark.slow
def test_lan_mode_announces_only_when_asked(lan, start):
    box = lan.host(BOX)
    start(box, "loopback", lan__enabled=True)
    assert curl(lan.host(PHONE), HTTP + DESCRIPTION)[0] == 200
    assert listening(box) == {"0.0.0.0:17832", "[::]:17832", "0.0.0.0:17833", "[::]:17833"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "fix"), [("loopback", "container-network.toml"), ("lan", "lan.hosts")]
)
def test_a_container_that_cannot_be_reached_gives_both_fixes(lan, start, monkeypatch, profile, fix):
    monkeypatch.setenv("container", "podman")
    service = start(lan.host(BOX), profile)
    wait_until(lambda: "--network=host" in service.log and fix in service.log)


@pytest.mark.slow
def test_behind_a_proxy_clients_get_its_address_and_still_need_a_token(lan, start):
    box = lan.host(BOX)
    service = start(box, "proxy")
    assert listening(box) == {"127.0.0.1:17832", "[::1]:17832"}
    link = latest_link(service)
    assert (link.base, link.fingerprint) == ("https://box.example.net", None)
    proxied = ("-H", "Host: box.example.net", "-H", "X-Forwarded-For: 100.64.0.7")
    proxied += ("-H", f"Origin: {link.base}")
    described = curl(box, LOOPBACK + DESCRIPTION, *proxied)[1]
    assert all(url.startswith(link.base) for url in urls_in(described))
    assert curl(box, f"{LOOPBACK}/v1/models", *proxied)[0] == 401
    assert curl(box, f"{LOOPBACK}/v1/models", *proxied, token=service.token())[0] == 200
    wait_until(lambda: "peer=100.64.0.7" in service.log)


@pytest.mark.slow
def test_on_a_container_network_the_host_and_the_next_container_each_get_their_url(lan, start):
    container, neighbour = lan.host("10.89.0.2"), lan.host("10.89.0.3")
    service = start(container, "container-network")
    assert latest_link(service).base == LOOPBACK
    token, route = service.token(), ("--connect-to", "::10.89.0.2:")
    for base in "http://lmsp:17832", LOOPBACK:
        described = curl(neighbour, base + DESCRIPTION, *route)[1]
        assert all(url.startswith(base) for url in urls_in(described))
        assert curl(neighbour, f"{base}/v1/models", *route, token=token)[0] == 200
        assert curl(neighbour, f"{base}/v1/models", *route)[0] == 401


@pytest.mark.slow
def test_a_published_port_is_dead_in_loopback_mode_and_works_with_the_profile(lan):
    published = ("--network=bridge", "--publish=127.0.0.1:17832:17832", "--env=LMSP_PORT=17832")
    box, host = Container(*published, without=["--network"]), lan.host(BOX)
    # Podman runs in the host, so its bridge and the published port are there too.
    with host.entered(), box:
        box.start()
        assert curl(host, LOOPBACK + DESCRIPTION)[0] == 0
        for told in wait_until(lambda: "Link:" in box.log and box.log), box.run("lmsp", "doctor"):
            assert "--network=host" in told
            assert "container-network.toml" in told

        profile = ROOT / "firmware-like-config" / "container-network.toml"
        box.options.append(f"--volume={profile}:/etc/lmsp/lmsp.toml:ro,z")
        box.start()
        assert all(
            url.startswith(LOOPBACK) for url in urls_in(curl(host, LOOPBACK + DESCRIPTION)[1])
        )
        token = box.run("lmsp", "token", "test")
        assert curl(host, f"{LOOPBACK}/v1/models", token=token)[0] == 200
        assert curl(host, f"{LOOPBACK}/v1/models")[0] == 401
        assert curl(lan.host(PHONE), HTTP + DESCRIPTION)[0] == 0
        assert re.search(r"^ok +network", box.run("lmsp", "doctor"), re.MULTILINE)
