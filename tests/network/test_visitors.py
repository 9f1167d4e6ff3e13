import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from appliance.config import Settings
from appliance.network.peers import identify
from appliance.network.visitors import Reception


def visit(config=None, *, peer="127.0.0.1", host="localhost:17832", **headers):
    configured = Settings.model_validate(config or {})
    headers = {name.replace("_", "-"): value for name, value in headers.items()} | {"host": host}
    scope = {
        "scheme": "http",
        "server": ("127.0.0.1", 17832),
        "state": {"peer": identify(configured, peer), "crowded": False},
        "headers": [(name.encode(), value.encode("latin-1")) for name, value in headers.items()],
    }
    return Reception(configured, None).visitor(scope)


@pytest.mark.parametrize("host", ["127.0.0.1:17832", "[::1]:17832", "LocalHost.", "localhost:9"])
def test_the_base_url_is_the_one_that_the_peer_used(host):
    visitor = visit(host=host)
    assert (visitor.refusal, visitor.base_url) == (None, f"http://{host}")


@pytest.mark.parametrize(
    "host",
    ["evil.example", "localhost.evil.example", "0.0.0.0", "localhost@evil.example", "localhost/x",
     "localhost:80:80", "", "a..b", "[::1", "[::1%x]", "localhost,localhost", "localhost\n"],
)  # fmt: skip
def test_a_foreign_or_malformed_host_is_refused(host):
    assert visit(host=host).refusal.code == "host_not_allowed"


def test_a_refused_host_is_admitted_by_the_setting_that_the_refusal_names():
    assert "lan.hosts" in visit(host="xn--bcher-kva.example").refusal.detail
    assert not visit({"lan": {"hosts": ["Bücher.Example."]}}, host="xn--bcher-kva.example").refusal


@pytest.mark.parametrize(
    "origin", ["https://evil.example", "null", "", "http://localhost:3000", "http://localhost"]
)
def test_a_foreign_origin_is_refused(origin):
    assert "allow_origins" in visit(origin=origin).refusal.detail


def test_only_a_listed_origin_gets_cors():
    config = {"allow_origins": ["HTTPS://Chat.Example:443/"]}
    assert visit(config, origin="https://chat.example").origin == "https://chat.example"
    own = visit(config, origin="http://localhost:17832")
    assert (own.refusal, own.origin) == (None, None)


def test_a_proxy_gets_the_public_url_whether_or_not_it_rewrites_the_host():
    config = {"public_url": "https://Box.example/ai/"}
    for host in "box.example", "127.0.0.1:17832":
        visitor = visit(config, host=host, origin="https://box.example")
        assert (visitor.refusal, visitor.base_url) == (None, "https://Box.example/ai")


@pytest.mark.parametrize(
    ("proxies", "forwarded", "address"),
    [
        ([], "10.0.0.7", "127.0.0.1"),
        (["127.0.0.1"], "10.0.0.7", "10.0.0.7"),
        (["127.0.0.1"], "1.2.3.4, 10.0.0.7", "10.0.0.7"),
        (["127.0.0.1", "10.0.0.0/24"], "9.9.9.9, 1.2.3.4, 10.0.0.7", "1.2.3.4"),
        (["127.0.0.1"], "1.2.3.4, <b>", "127.0.0.1"),
        (["127.0.0.1"], "fe80::1%forged line", "fe80::1"),
    ],
)
def test_forwarding_counts_only_from_trusted_proxies(proxies, forwarded, address):
    assert visit({"trusted_proxies": proxies}, x_forwarded_for=forwarded).address == address


def test_a_forwarded_scheme_counts_only_from_trusted_proxies():
    request = {"host": "localhost", "origin": "https://localhost", "x_forwarded_proto": "https"}
    assert visit(**request).refusal.code == "origin_not_allowed"
    assert not visit({"trusted_proxies": "127.0.0.1"}, **request).refusal


@pytest.mark.parametrize(
    ("peer", "allowed"),
    [("192.168.1.9", True), ("100.101.1.1", True), ("fe80::1%eth0", True), ("fd00::1", True),
     ("2001:db8::1", False), ("172.32.0.1", False)],
)  # fmt: skip
def test_only_private_peers_are_allowed_by_default(peer, allowed):
    assert identify(Settings.model_validate({"lan": {"enabled": True}}), peer).allowed == allowed


@given(*[st.text(st.sampled_from("localhst.:[]%,/@ 17-_\xe9\n"), max_size=20)] * 3)
def test_any_headers_give_a_visitor_whose_address_is_safe_to_log(host, origin, forwarded):
    visitor = visit(
        {"trusted_proxies": "127.0.0.1"}, host=host, origin=origin, x_forwarded_for=forwarded
    )
    assert visitor.refusal
    assert set(visitor.address) <= set("0123456789abcdef.:")


@pytest.mark.parametrize(
    ("lan", "says"),
    [
        ({"announce": True}, "needs LAN mode"),
        ({"hosts": ["https://box"]}, "no scheme"),
        ({"hosts": ["box:17833"]}, "no scheme, port"),
        ({"hosts": ["*.example"]}, "wildcard"),
        ({"hosts": ["192.168.1.300"]}, "not a host name or an address"),
        ({"allow_from": ["192.168.1.5/24"]}, "host bits"),
        ({"allow_http": ["homeassistant.local"]}, "Give an address"),
        ({"allow_http": [5]}, "Give an address"),
        ({"certificate_file": "a.pem"}, "both"),
    ],
)
def test_a_setting_that_could_mislead_is_refused(lan, says):
    with pytest.raises(ValidationError, match=says):
        Settings.model_validate({"lan": lan})
