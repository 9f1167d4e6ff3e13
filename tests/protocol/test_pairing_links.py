import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.client.pairing import normalise_address, parse_link
from appliance.protocol.errors import Problem
from appliance.protocol.pairing import PairingLink, normalise_code
from tests.fuzz.damage import CHANCE, cases, damage

LINK = "https://10.0.0.1:2345/box/pair#code=A01B2-C3D4E&id=svc_1&fp=abc"


@pytest.mark.parametrize("typed", ["A01B2-C3D4E", " a01b2 c3d4e\r\n", "AOlB2–C3D4E", "a0ib2c3d4e"])
def test_a_code_is_read_however_it_is_typed(typed):
    assert normalise_code(typed) == "A01B2-C3D4E"


@given(
    st.sampled_from(["http://127.0.0.1:1", "https://[fd00::1]:2", "https://box.example/lmsp"]),
    st.text(min_size=1),
    st.none() | st.text(min_size=1),
)
def test_a_link_survives_being_written_and_read(base, service_id, fingerprint):
    link = PairingLink(base, "A01B2-C3D4E", service_id, fingerprint)
    assert PairingLink.parse(f" {link}\n") == link


@pytest.mark.parametrize(
    "pasted",
    [
        LINK.replace("&", "\r\n  &").replace(":2", "\n:2"),
        LINK.replace("/pair", "/pair?utm_source=mail"),
        LINK.replace("/pair", "/pair/"),
        LINK.replace("https", "HTTPS"),
    ],
)
def test_a_link_is_read_as_terminals_and_messengers_pass_it_on(pasted):
    assert PairingLink.parse(pasted) == PairingLink.parse(LINK)


@cases(4)
@given(CHANCE.map(lambda chance: damage(LINK.encode(), chance).decode("latin-1")) | st.text())
def test_any_text_is_refused_or_is_a_link_that_can_be_followed(text):
    try:
        link = parse_link(text)
        base = httpx2.URL(normalise_address(link.base))
    except Problem as problem:
        outcome = problem.code == "invalid_request"
    else:
        outcome = base.scheme in ("http", "https") and not base.query and not base.userinfo
        assert parse_link(str(link)).base == link.base
    assert outcome
