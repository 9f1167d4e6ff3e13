"""What keeps a pull from beginning. Whole pulls are in tests/backends/llama/test_pulls.py."""

import pytest
from huggingface_hub import close_session

from appliance.models.hub import Hub
from appliance.models.names import HubName
from appliance.protocol.errors import Problem
from tests.support import hub as stand_in


@pytest.fixture(scope="module")
def served():
    with stand_in.Hub() as hub:
        yield hub


@pytest.mark.parametrize(
    ("status", "headers", "advice"),
    [
        (403, {"X-Error-Message": "Access to this resource is disabled."}, "has disabled o/r"),
        (403, {"X-Error-Code": "EgressLimitReached"}, "the limit is reached"),
        (429, {}, "the limit is reached"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "the token"),
        (503, {}, "status 503"),
        (200, {}, "does not answer as a model hub does"),
    ],
)
def test_each_refusal_of_the_hub_gets_its_own_advice(served, status, headers, advice):
    served.refusal = status, headers
    with pytest.raises(Problem, match=advice):
        Hub(served.url, None).plan(HubName("o/r"))


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ALL_PROXY", "socks5://me:secret@127.0.0.1:9"),
        ("HTTPS_PROXY", "socks://me:secret@127.0.0.1:9"),
        ("HTTP_PROXY", "http://me:secret@127.0.0.1:port"),
        ("SSL_CERT_FILE", f"{__file__}.absent"),
        ("SSL_CERT_FILE", __file__),
    ],
)
def test_a_variable_that_cannot_be_used_is_named(served, monkeypatch, variable, value):
    close_session()
    monkeypatch.setenv(variable, value)
    with pytest.raises(Problem, match=variable) as refused:
        Hub(served.url, None)
    assert "secret" not in refused.value.detail
