"""A code or a token goes only to what has proved to be the service."""

import stat
from dataclasses import replace

import httpx2
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from appliance.client import (
    Keyring,
    Unreachable,
    Untrusted,
    connect,
    discover,
    examine,
    pair,
)
from appliance.client.trust import Trust
from appliance.protocol.errors import Problem
from appliance.protocol.pairing import PairingLink
from tests.support.laptop import TOKEN, Authority


@pytest.fixture
def box(stand_in):
    authority = Authority()
    service = stand_in(authority.context())
    service.replies["GET /authority.crt"] = authority.pem.encode()
    service.authority = authority
    service.link = str(
        PairingLink(service.address, "ABCDE-FGHJK", service.id, authority.fingerprint)
    )
    return service


def impostors(stand_in, box):
    """One without TLS, one with an authority of its own, and two that show the box's."""
    own = Authority()
    made = [stand_in(), *(stand_in(own.context()) for _ in range(3))]
    shown = [box.authority.pem, own.pem, box.authority.pem, box.authority.pem + own.pem]
    for impostor, pem in zip(made, shown, strict=True):
        impostor.replies["GET /authority.crt"] = pem.encode()
    return made


async def test_a_link_pins_the_authority_and_only_the_owner_can_read_the_token(box):
    pairing = await pair(box.link, "laptop")
    assert pairing.trust.authority == box.authority.pem
    assert TOKEN not in repr(pairing)
    [file] = Keyring.default().folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]


async def test_a_links_code_passes_impostors_by(box, stand_in, around):
    others = impostors(stand_in, box)
    around.announced += [(one.address, box.id) for one in others]
    link = box.link.replace(box.address, others[1].address)
    with pytest.raises(Unreachable, match=r"code was not sent.*fingerprint"):
        await pair(link)
    around.announced.append((box.address, box.id))
    await pair(link)
    assert box.secrets == ["POST /hello"]
    assert [(bool(one.requests), one.secrets) for one in others] == [(True, [])] * 4


async def test_a_pinned_token_passes_impostors_by_on_loopback_too(box, stand_in, around):
    await pair(box.link)
    others = impostors(stand_in, box)
    around.loopback += [one.address for one in others]
    box.close()
    async with await connect() as client:
        with pytest.raises(Unreachable, match=r"not HTTPS.*does not verify against the pinned"):
            await client.models()
        moved = stand_in(box.authority.context())
        around.announced.append((moved.address, box.id))
        await client.models()
    assert moved.secrets == ["GET /x/models"]
    assert [(bool(one.requests), one.secrets) for one in others] == [(True, [])] * 4


async def test_a_pin_admits_no_authority_that_the_machine_trusts(
    box, stand_in, monkeypatch, tmp_path
):
    await pair(box.link)
    public = Authority()
    (tmp_path / "public.pem").write_text(public.pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "public.pem"))
    impostor = stand_in(public.context())
    box.description["interfaces"] = impostor.description["interfaces"]
    async with await connect() as client:
        with pytest.raises(Unreachable, match="pinned authority"):
            await client.models()
    assert not impostor.requests


async def test_an_ordinary_certificate_must_be_for_the_name_that_was_paired(
    stand_in, around, monkeypatch, tmp_path
):
    public = Authority("box.test", "other.test")
    (tmp_path / "public.pem").write_text(public.pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "public.pem"))
    impostor = stand_in(public.context("127.0.0.1")).remembered(Trust(host="box.test", tls=True))
    real = stand_in(public.context("box.test"))
    around.announced.append((real.address, real.id))
    async with await connect() as client:
        await client.models()
    assert (impostor.secrets, real.secrets) == ([], ["GET /x/models"])


async def test_every_url_of_a_description_is_held_to_the_pin(box, stand_in):
    impostor = stand_in()
    box.description["interfaces"].append({"kind": "openai", "version": "", "url": impostor.address})
    await pair(box.link)
    async with await connect() as client:
        with pytest.raises(Untrusted):
            async with client.connection.open("openai", "GET", "models", b"", {}, None):
                pass
    box.description["authentication"]["pairing_url"] = f"{impostor.address}/hello"
    with pytest.raises(Untrusted):
        await pair(box.link)
    assert not impostor.requests


async def test_no_redirect_or_proxy_is_followed(stand_in, monkeypatch):
    service, elsewhere = stand_in().remembered(), stand_in()
    service.replies["GET /x/models"] = (307, {"Location": f"{elsewhere.address}/x/models"}, b"")
    monkeypatch.setenv("http_proxy", elsewhere.address)
    monkeypatch.setenv("no_proxy", "")
    async with await connect() as client:
        with pytest.raises(Problem, match="307"):
            await client.models()
    assert not elsewhere.requests


def test_a_pairing_without_tls_holds_for_its_own_host_only():
    Trust(host="127.0.0.1", tls=False).check(httpx2.URL("http://[::1]:9/"))
    Trust(host="box", tls=False).check(httpx2.URL("http://box:9/"))
    for paired, offered in ("127.0.0.1", "box"), ("box", "127.0.0.1"), ("box", "other"):
        with pytest.raises(Untrusted):
            Trust(host=paired, tls=False).check(httpx2.URL(f"http://{offered}/"))


async def test_a_given_token_is_not_sent_to_an_unverified_address(box):
    with pytest.raises(Unreachable, match="CERTIFICATE_VERIFY_FAILED"):
        await connect(address=box.address, token=TOKEN)
    assert not box.requests


async def test_a_given_token_follows_its_address_up_to_tls_and_never_down(
    stand_in, monkeypatch, tmp_path
):
    public = Authority()
    (tmp_path / "public.pem").write_text(public.pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "public.pem"))
    plain, secure = stand_in(), stand_in(public.context("127.0.0.1"))
    one, other = plain.description, secure.description
    one["interfaces"], other["interfaces"] = other["interfaces"], one["interfaces"]
    async with await connect(address=plain.address, token=TOKEN) as client:
        await client.models()
    with pytest.raises(Untrusted):
        await connect(address=secure.address, token=TOKEN)
    assert (plain.secrets, secure.secrets) == ([], ["GET /x/models"])


async def test_a_given_token_goes_in_the_clear_to_no_other_host(stand_in):
    service = stand_in()
    service.description["interfaces"][0]["url"] = "http://192.0.2.1/x"
    with pytest.raises(Untrusted, match="one host only"):
        await connect(address=service.address, token=TOKEN)


async def test_a_bare_code_is_not_led_from_https_down_to_http(box, stand_in):
    box.description["interfaces"] = stand_in().description["interfaces"]
    [found] = await discover(box.address)
    with pytest.raises(Untrusted, match="not HTTPS"):
        await examine(found)


async def test_another_machine_cannot_choose_the_local_port_that_gets_a_secret(stand_in):
    [found] = await discover(stand_in().address)
    trust = Trust(host="127.0.0.1", tls=False)
    await trust.prove(found)
    with pytest.raises(Untrusted, match="another machine"):
        await trust.prove(replace(found, address="http://192.0.2.1:17832"))


@pytest.mark.parametrize(
    "url", ["{box}/x/devices/self?", "{box}/x/devices/self#", "https://a..b/x"]
)
async def test_an_impostors_url_neither_steers_a_request_nor_ends_the_search(
    box, stand_in, around, url
):
    await pair(box.link)
    impostor = stand_in()
    impostor.description["interfaces"][0]["url"] = url.format(box=box.origin)
    async with await connect(address=impostor.address) as client:
        await client.models()
    assert box.secrets == ["POST /hello", "GET /x/models"]


async def test_an_altered_authority_is_refused_although_its_key_is_the_links(box):
    genuine = x509.load_pem_x509_certificate(box.authority.pem.encode()).public_bytes(Encoding.DER)
    ends_sooner = x509.load_der_x509_certificate(genuine.replace(b"21200101", b"20990101"))
    box.replies["GET /authority.crt"] = ends_sooner.public_bytes(Encoding.PEM)
    with pytest.raises(Unreachable, match="not an authority's"):
        await pair(box.link)


@pytest.mark.parametrize("described_as_the_box", [True, False])
async def test_pairing_with_another_service_never_replaces_a_pin(
    box, stand_in, described_as_the_box
):
    pinned = await pair(box.link)
    other = stand_in(service_id=box.id if described_as_the_box else "its own")
    other.replies["POST /hello"]["service_id"] = box.id
    with pytest.raises(Untrusted, match="paired already"):
        await pair(str(PairingLink(other.address, "ABCDE-FGHJK", other.id)))
    assert [one.model_dump() for one in Keyring.default().all()] == [pinned.model_dump()]
