import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from appliance.client import Keyring, Unreachable, connect, discover
from appliance.client.description import normalise_address
from appliance.protocol.errors import Problem

DESCRIPTION = "GET /.well-known/lmsp.json"


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        ("Box.local", "http://box.local:17832"),
        (" 192.168.1.20:8000/ ", "http://192.168.1.20:8000"),
        ("box:80", "http://box"),
        ("fd00::1", "http://[fd00::1]:17832"),
        ("[::1]:5", "http://[::1]:5"),
        ("HTTPS://example.org/llm/", "https://example.org/llm"),
        ("http://box:1/.well-known/lmsp.json", "http://box:1"),
    ],
)
def test_an_address_is_read_as_people_write_it(typed, address):
    assert normalise_address(typed) == address


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(st.lists(st.sampled_from([*"a1.:/[]@?#% é\n", "http://", "ftp://", "::1", "99999"])))
def test_any_text_is_an_address_or_is_refused(pieces):
    try:
        address = normalise_address("".join(pieces))
    except Problem as problem:
        address = problem.code
    assert address == "invalid_request" or address.startswith("http://")


async def test_the_three_ways_are_tried_in_order(stand_in, around):
    given_, local, announced = (stand_in(service_id=name) for name in "abc")
    around.loopback.append(local.address)
    around.announced.append((announced.address, "c"))

    assert [(one.id, one.way) for one in await discover(given_.address)] == [("a", "address")]
    assert not local.requests

    given_.replies[DESCRIPTION] = b"<html>a router's page</html>"
    found = await discover(given_.address)
    assert [(one.id, one.way) for one in found] == [("b", "loopback"), ("c", "mdns")]


async def test_an_announcement_counts_only_if_the_description_has_its_id(stand_in, around):
    service = stand_in(service_id="real", root="/below/here")
    around.announced.append((service.address, "claimed"))
    assert await discover() == []
    around.announced.append((service.address, "real"))
    assert [one.address for one in await discover()] == [service.address]


@pytest.mark.parametrize(
    "reply", [b" " * 100_000, b"", None, {"protocol": "other"}, (302, {"Location": "/x"}, b"")]
)
async def test_what_is_no_description_is_passed_over(stand_in, reply):
    service = stand_in()
    service.replies[DESCRIPTION] = reply
    assert await discover(service.address) == []


async def test_a_service_is_remembered_by_its_id_and_not_its_address(stand_in, around):
    old = stand_in().remembered()
    old.description["service"]["id"] = "the next tenant"
    new = stand_in()
    around.announced.append((new.address, new.id))
    async with await connect() as client:
        assert await client.models() == []
    assert (old.secrets, new.secrets) == ([], ["GET /x/models"])
    assert Keyring.default().choose().last_seen == new.address


async def test_a_given_address_outranks_the_one_last_seen(stand_in):
    last_seen, given_ = stand_in().remembered(), stand_in()
    async with await connect(address=given_.address) as client:
        await client.models()
    assert (last_seen.requests, given_.secrets) == ([], ["GET /x/models"])


async def test_no_other_service_stands_in_for_a_silent_address(stand_in):
    paired, silent = stand_in().remembered(), stand_in()
    silent.close()
    with pytest.raises(Unreachable, match="Cannot reach"):
        await connect(address=silent.address)
    assert not paired.requests


async def test_a_request_follows_the_service_to_a_new_address(stand_in, around):
    old, new = stand_in().remembered(), stand_in()
    new.replies["POST /x/tasks/t/cancel"] = {}
    async with await connect() as client:
        await client.models()
        old.close()
        around.loopback.append(new.address)
        await client.cancel("t")
    assert new.secrets == ["POST /x/tasks/t/cancel"]
