"""Handshakes in memory, by a client as strict as Python 3.13's default."""

import ssl
from contextlib import suppress
from datetime import timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import Encoding

from appliance.network import issuing
from appliance.network.authority import OwnAuthority
from appliance.network.mounted import MountedCertificate
from appliance.network.tls import server_context
from appliance.protocol.base import now
from appliance.protocol.errors import Fatal

NAME, ADDRESS = "lmsp-1.local", "192.168.1.2"


class Secrets(dict):
    async def get(self, name):
        return super().get(name)

    async def put(self, name, value):
        self[name] = value


async def start(secrets, hosts=(), addresses=(ADDRESS,)):
    authority = await OwnAuthority.open(secrets, "lmsp-1", [*hosts, NAME])
    await authority.refresh(addresses)
    return authority


def handshake(context, trusted, host):
    """Return the certificate that a client which trusts only `trusted` has accepted for `host`."""
    strict = ssl.create_default_context(cadata=trusted.decode())
    strict.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = strict.wrap_bio(down, up, server_hostname=host)
    for side in client, context.wrap_bio(up, down, server_side=True):
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    client.do_handshake()
    return x509.load_der_x509_certificate(client.getpeercert(binary_form=True))


def connect(box, trusted, host, at=ADDRESS):
    return handshake(box.context_for(at), trusted, host)


def key_pem(key, passphrase=None):
    sealing = serialization.NoEncryption()
    if passphrase:
        sealing = serialization.BestAvailableEncryption(passphrase)
    return key.private_bytes(Encoding.PEM, serialization.PrivateFormat.PKCS8, sealing)


async def test_a_global_address_on_the_machine_does_not_void_the_certificate():
    box = await start(Secrets(), ["box.example"], ["2001:db8::2", ADDRESS, "fd00::2"])
    for host in NAME, "box.example", ADDRESS, "fd00::2", "localhost", "127.0.0.1", "::1":
        connect(box, box.authority_pem, host)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        connect(box, box.authority_pem, "2001:db8::2")


@pytest.mark.parametrize("host", ["bank.example", "other.local", "8.8.8.8", "2001:db8::1"])
def test_a_stolen_authority_cannot_vouch_for_the_internet(host):
    key, server_key = issuing.new_key(), issuing.new_key()
    trusted = issuing.issue_authority(key, "box", [NAME]).public_bytes(Encoding.PEM)
    forged = issuing.issue_leaf(server_key, key, "box", [host], now()).public_bytes(Encoding.PEM)
    with pytest.raises(ssl.SSLCertVerificationError, match="subtree violation"):
        handshake(server_context(forged, key_pem(server_key)), trusted, host)


async def test_a_restart_keeps_every_fingerprint():
    secrets = Secrets()
    assert (await start(secrets)).notes() == (await start(secrets)).notes()


async def test_a_new_address_is_certified_under_the_same_authority():
    box = await start(Secrets())
    trusted = box.authority_pem
    await box.refresh(["10.0.0.9"])
    connect(box, trusted, "10.0.0.9")
    with pytest.raises(ssl.SSLCertVerificationError):
        connect(box, trusted, ADDRESS)


@pytest.mark.parametrize("days", [-380, 30])
async def test_a_certificate_near_expiry_or_from_a_wrong_clock_is_replaced(monkeypatch, days):
    with monkeypatch.context() as clock:
        clock.setattr("appliance.network.authority.now", lambda: now() + timedelta(days=days))
        box = await start(Secrets())
    await box.refresh([ADDRESS])
    assert connect(box, box.authority_pem, NAME).not_valid_after_utc > now() + timedelta(days=390)


async def test_changing_the_names_never_breaks_a_device_that_trusts_the_box():
    secrets, devices, fingerprints = Secrets(), [], set()
    for hosts in ["a.example"], ["a.example", "b.example", "203.0.113.9"], [], ["a.example"]:
        box = await start(secrets, hosts)
        fingerprints.add(box.fingerprint)
        devices.append((box.authority_pem, hosts))
        for trusted, known in devices:
            for host in {*known} & {*hosts} | {NAME, ADDRESS}:
                connect(box, trusted, host, at=host if host[0].isdigit() else ADDRESS)
    assert len(fingerprints) == 1


@pytest.fixture
def issue(tmp_path):
    """Write an owner's certificate and key, and return the authority that signed them."""

    def issue(*hosts, passphrase=None):
        key, server_key = issuing.new_key(), issuing.new_key()
        leaf = issuing.issue_leaf(server_key, key, "owner", hosts, now())
        as_saved_on_windows = leaf.public_bytes(Encoding.PEM).replace(b"\n", b"\r\n")
        (tmp_path / "cert.pem").write_bytes(b"\xef\xbb\xbf" + as_saved_on_windows)
        (tmp_path / "key.pem").write_bytes(key_pem(server_key, passphrase))
        return issuing.issue_authority(key, "owner", ["example"]).public_bytes(Encoding.PEM)

    return issue


def mount(folder, listed=()):
    return MountedCertificate(folder / "cert.pem", folder / "key.pem", listed)


async def test_a_renewal_is_taken_up_and_half_of_one_is_waited_out(tmp_path, issue, caplog):
    first = issue("box.example")
    box = mount(tmp_path)
    (tmp_path / "key.pem").write_bytes(key_pem(issuing.new_key()))
    await box.refresh([])
    await box.refresh([])
    connect(box, first, "box.example")
    assert caplog.text.count("stays in use") == 1
    second = issue("box.example")
    await box.refresh([])
    connect(box, second, "box.example")
    assert box.status()["fault"] is None


def test_an_expired_certificate_is_a_fault(tmp_path, issue, monkeypatch):
    issue("box.example")
    monkeypatch.setattr("appliance.network.mounted.now", lambda: now() + timedelta(days=400))
    assert "has expired" in mount(tmp_path).status()["fault"]


def test_a_wildcard_certificate_takes_the_name_from_lan_hosts(tmp_path, issue):
    issue("*.home.example")
    with pytest.raises(Fatal, match=r"lan\.hosts"):
        mount(tmp_path)
    assert mount(tmp_path, ["other.example", "box.home.example"]).hosts == ["box.home.example"]


def test_each_fault_of_the_owners_files_is_named(tmp_path, issue):
    with pytest.raises(Fatal, match=r"lan\.certificate_file: cannot read"):
        mount(tmp_path)
    issue("box.example", passphrase=b"secret")
    with pytest.raises(Fatal, match=r"lan\.key_file.*no passphrase"):
        mount(tmp_path)
    (tmp_path / "cert.pem").write_text("not a certificate")
    with pytest.raises(Fatal, match="holds no PEM certificate"):
        mount(tmp_path)
