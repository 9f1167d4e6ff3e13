"""The fixed limits on a request: the last size is served, and the next is refused by name."""

import socket

import pytest

from tests.support.lmsp import API
from tests.support.scripted import MODEL
from tests.support.sdks import says

RESPONSES, CHAT = f"{API}/responses", "/v1/chat/completions"


def tools(count, letters=8):
    return [{"name": f"f{number:0{letters - 1}}"} for number in range(count)]


def functions(count):
    return [{"type": "function", "function": tool} for tool in tools(count)]


def metadata(keys=1, key=2, value=1):
    return {f"{number:0{key}}": "v" * value for number in range(keys)}


@pytest.fixture(scope="module")
def device(scripted):
    return scripted.device()


@pytest.mark.parametrize(
    ("path", "field", "limit", "sized"),
    [
        (RESPONSES, "input", 20_000, lambda n: says("") * n),
        (RESPONSES, "tools", 512, tools),
        (RESPONSES, "tools", 256, lambda n: tools(1, letters=n)),
        (RESPONSES, "stop", 64, lambda n: ["END"] * n),
        (RESPONSES, "stop", 1024, lambda n: "E" * n),
        (RESPONSES, "n", 16, int),
        (RESPONSES, "logprobs", 20, int),
        (RESPONSES, "metadata", 16, metadata),
        (RESPONSES, "metadata", 64, lambda n: metadata(key=n)),
        (RESPONSES, "metadata", 512, lambda n: metadata(value=n)),
        (CHAT, "tools", 512, functions),
        (CHAT, "stop", 64, lambda n: ["END"] * n),
        (CHAT, "n", 16, int),
        ("/api/chat", "tools", 512, functions),
        ("/v1/embeddings", "input", 2048, lambda n: ["x"] * n),
        ("/api/embed", "input", 2048, lambda n: ["x"] * n),
    ],
)
def test_a_field_is_served_at_its_limit_and_named_past_it(device, path, field, limit, sized):
    def post(size):
        model = "embedder" if "embed" in path else MODEL
        least = {"model": model, "input": "x", "messages": says("x"), "store": False}
        return device.post(path, json=least | {field: sized(size)})

    assert post(limit).status_code == 200
    refusal = post(limit + 1)
    assert refusal.status_code == 400
    assert field in refusal.text
    assert f"{limit}" in refusal.text
    assert len(refusal.text) < 2000


def test_headers_are_served_below_their_limit_and_refused_well_past_it(scripted):
    for size, status in (60_000, b"200"), (140_000, b"431"):
        with socket.create_connection(("127.0.0.1", scripted.port)) as connection:
            head = f"GET /healthz HTTP/1.1\r\nHost: localhost\r\nCookie: {'x' * size}\r\n\r\n"
            connection.sendall(head.encode())
            assert connection.recv(12).endswith(status)
