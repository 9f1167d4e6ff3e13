from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.protocol.pairing import PairingLink, normalise_code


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


@given(st.sampled_from(["", "https://", "https://a/pair#", "http://[/pair#code=1&"]), st.text())
def test_any_other_text_is_a_value_error_or_a_whole_link(start, rest):
    with suppress(ValueError):
        link = PairingLink.parse(start + rest)
        assert link.base.startswith("http")
        assert link.service_id
