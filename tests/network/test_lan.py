"""LAN mode, seen from a second host."""

import json
import os
import shutil
import socket
import ssl

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from appliance.network import issuing
from appliance.network.server import CONNECTIONS_PER_LAN_PEER
from appliance.protocol.base import now
from appliance.protocol.pairing import PairingLink
from tests.network.visiting import (
    BOX,
    DESCRIPTION,
    HTTP,
    HTTPS,
    PHONE,
    curl,
    latest_link,
    network_status,
    trust,
    urls_in,
)
from tests.support.needs import require
from tests.support.qr import scan
from tests.support.service import wait_until

pytestmark = pytest.mark.slow


def test_a_phone_scans_the_log_checks_the_authority_pairs_and_chats(lan, start, tmp_path):
    service, phone = start(lan.host(BOX)), lan.host(PHONE)
    latest_link(service)
    [scanned] = scan(service.log, dark_terminal=True)
    assert scan(service.log, dark_terminal=False) == [scanned]
    link = PairingLink.parse(scanned)
    assert link.base == HTTPS

    authority = trust(phone, tmp_path)
    key_hash = f"openssl x509 -in {authority} -noout -pubkey | openssl pkey -pubin -outform der"
    assert phone.run("sh", "-c", f"{key_hash} | sha256sum").stdout[:64] == link.fingerprint
    shown = phone.run("openssl", "x509", "-in", authority, "-noout", "-fingerprint", "-sha256")
    assert shown.stdout.partition("=")[2] in service.log

    assert curl(phone, HTTPS + DESCRIPTION)[0] == 0
    pairing = json.dumps({"code": link.code, "device_name": "phone"})
    _, paired = curl(phone, f"{HTTPS}/lmsp/v1/pair", "--cacert", authority, "-d", pairing)
    request = ("--cacert", authority, "-d", json.dumps({"model": "scripted", "input": "hi there"}))
    _, answer = curl(phone, f"{HTTPS}/lmsp/v1/responses", *request, token=paired["token"])
    assert answer["output_text"].strip() == "hi there"
    files = [each for each in service.state_dir.rglob("*") if each.is_file()]
    assert files
    assert not any(b"PRIVATE KEY" in file.read_bytes() for file in files)


def test_plain_http_takes_a_token_only_from_the_hosts_that_are_admitted(lan, start):
    box, phone, assistant = lan.host(BOX), lan.host(PHONE), lan.host("192.168.77.20")
    service = start(box, lan__allow_http=assistant.address)
    token = service.token()
    for path in "/lmsp/v1/models", "/v1/models", "/api/tags", "/metrics", "/lmsp/v1/pair":
        status, error = curl(phone, HTTP + path, "-H", "X-Forwarded-For: 127.0.0.1", token=token)
        assert status == 403
        assert HTTPS in str(error)
        assert f'allow_http = ["{PHONE}"]' in str(error)
    assert all(url.startswith(HTTPS) for url in urls_in(curl(phone, HTTP + DESCRIPTION)[1]))
    for peer, base in (assistant, HTTP), (box, "http://127.0.0.1:17832"):
        assert all(url.startswith(base) for url in urls_in(curl(peer, base + DESCRIPTION)[1]))
        assert curl(peer, f"{base}/v1/models", token=token)[0] == 200
        assert curl(peer, f"{base}/v1/models")[0] == 401


def test_a_global_address_does_not_publish_the_service(lan, start, tmp_path):
    box, phone = lan.host(BOX), lan.host(PHONE)
    for number, host in enumerate((box, phone), start=2):
        host.add_address(f"2001:db8::{number}/64")
        host.add_address(f"fd77::{number}/64")
    start(box)
    for base in "http://[2001:db8::2]:17832", "https://[2001:db8::2]:17833":
        status, problem = curl(phone, base + DESCRIPTION, "--insecure")
        assert (status, problem["code"]) == (403, "peer_not_allowed")
        assert "lan.allow_from" in problem["detail"]
    described = curl(phone, "http://[fd77::2]:17832" + DESCRIPTION)[1]
    assert described["openapi"].startswith("https://[fd77::2]:17833/")
    assert curl(phone, described["openapi"], "--cacert", trust(phone, tmp_path))[0] == 200
    assert curl(phone, HTTP + DESCRIPTION, "-H", "Host: rebound.example")[0] == 403


def test_the_link_and_the_certificate_follow_a_late_network_and_a_new_address(lan, start, tmp_path):
    box, phone = lan.host(None), lan.host(PHONE)
    service = start(box)
    first = latest_link(service)
    wait_until(lambda: "no network yet" in service.log)
    authority = trust(box, tmp_path, "http://127.0.0.1:17832")
    for address in BOX, "192.168.77.9":
        box.set_address(address)
        base = f"https://{address}:17833"
        wait_until(lambda base=base: latest_link(service).base == base)
        assert curl(phone, base + DESCRIPTION, "--cacert", authority)[0] == 200
        assert latest_link(service).fingerprint == first.fingerprint


def test_one_peer_cannot_take_every_connection(lan, start):
    box, greedy, phone = lan.host(BOX), lan.host("192.168.77.4"), lan.host(PHONE)
    start(box)
    with greedy.entered():
        for _ in range(CONNECTIONS_PER_LAN_PEER):
            lan.enter_context(socket.create_connection((BOX, 17832)))
    assert curl(greedy, HTTP + DESCRIPTION)[1]["code"] == "rate_limited"
    assert curl(phone, HTTP + DESCRIPTION)[0] == 200


def test_the_owners_certificate_replaces_the_authority(lan, start, tmp_path):
    key, server_key = issuing.new_key(), issuing.new_key()
    for file, certificate in {
        "root.pem": issuing.issue_authority(key, "owner", ["example"]),
        "chain.pem": issuing.issue_leaf(server_key, key, "owner", ["box.example"], now()),
    }.items():
        (tmp_path / file).write_bytes(certificate.public_bytes(Encoding.PEM))
    key_file = tmp_path / "key.pem"
    key_file.write_bytes(
        server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    box, phone = lan.host(BOX), lan.host(PHONE)
    link = latest_link(
        start(box, lan__certificate_file=tmp_path / "chain.pem", lan__key_file=key_file)
    )
    assert (link.base, link.fingerprint) == ("https://box.example:17833", None)
    assert curl(phone, f"{HTTP}/authority.crt")[0] == 404
    by_name = ("--cacert", tmp_path / "root.pem", "--resolve", f"box.example:17833:{BOX}")
    assert curl(phone, curl(phone, HTTP + DESCRIPTION)[1]["openapi"], *by_name)[0] == 200


def with_curl(phone, authority, hosts):
    to_box = ("--cacert", authority, "--connect-to", f"::{BOX}:")
    return [curl(phone, f"https://{host}:17833/healthz", *to_box)[0] == 200 for host in hosts]


def with_python(phone, authority, hosts):
    context = ssl.create_default_context(cafile=authority)
    context.verify_flags |= ssl.VERIFY_X509_STRICT

    def accepts(host):
        with phone.entered(), socket.create_connection((BOX, 17833)) as plain:
            try:
                context.wrap_socket(plain, server_hostname=host).close()
            except ssl.SSLCertVerificationError:
                return False
        return True

    return [accepts(host) for host in hosts]


def with_node(phone, authority, hosts):
    require(shutil.which("node"), "node")
    program = f"""
        const accepts = name => new Promise(say => require("https").get(
            {{host: "{BOX}", port: 17833, path: "/healthz", headers: {{host: name}}, agent: false}},
            reply => say(reply.resume().statusCode == 200)).on("error", () => say(false)));
        Promise.all({json.dumps(hosts)}.map(accepts)).then(all => console.log(JSON.stringify(all)));
    """
    env = os.environ | {"NODE_EXTRA_CA_CERTS": str(authority)}
    return json.loads(phone.run("node", "-e", program, env=env).stdout)


def with_chromium(phone, authority, hosts):
    from playwright.sync_api import Error, sync_playwright

    require(shutil.which("chromium") and shutil.which("certutil"), "chromium and certutil")
    home = authority.parent / "browser"
    (database := home / ".pki" / "nssdb").mkdir(parents=True, exist_ok=True)
    add = ("-A", "-n", "box", "-t", "C,,", "-i", authority)
    phone.run("certutil", "-d", f"sql:{database}", *add, check=True)

    def accepts(page, host):
        try:
            return page.goto(f"https://{host}:17833/healthz").ok
        except Error as error:
            return "ERR_CERT" not in error.message and pytest.fail(error.message)

    with phone.entered(), sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[f"--host-resolver-rules=MAP * {BOX}", "--no-proxy-server"],
            env={"HOME": str(home), "PATH": os.environ["PATH"]},
        )
        return [accepts(browser.new_page(), host) for host in hosts]


@pytest.mark.parametrize("client", [with_curl, with_python, with_node, with_chromium])
def test_clients_that_trust_the_authority_outlast_a_name_added_later(lan, start, tmp_path, client):
    box, phone = lan.host(BOX), lan.host(PHONE)
    service = start(box, lan__hosts="first.example")
    authority, stable = trust(phone, tmp_path), network_status(service)["announcing"]["host"]
    service.stop()
    start(box, lan__hosts="first.example,later.example")
    hosts = [BOX, stable, "first.example", "later.example"]
    assert client(phone, authority, hosts) == [True, True, True, False]
    shutil.rmtree(tmp_path / "browser", ignore_errors=True)
    assert client(phone, trust(phone, tmp_path), hosts) == [True] * 4
