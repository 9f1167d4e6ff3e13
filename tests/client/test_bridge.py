import asyncio
import json
from contextlib import asynccontextmanager

import httpx2
import pytest

from appliance.cli import bridging
from appliance.client import Keyring, pair
from tests.support.laptop import TOKEN, link_of
from tests.support.scripted import MODEL, script
from tests.support.service import free_port

PAGE = "vscode-webview://editor"


@asynccontextmanager
async def bridged():
    port = free_port()
    listeners = bridging.listen(port)
    assert {each.getsockname()[0] for each in listeners} <= {"127.0.0.1", "::1"}
    serving = asyncio.create_task(
        bridging.serve(Keyring.default().choose(), None, listeners, [PAGE])
    )
    try:
        async with httpx2.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False, timeout=60
        ) as http:
            yield http
    finally:
        serving.cancel()
        await asyncio.gather(serving, return_exceptions=True)


@pytest.fixture
async def bridge(scripted):
    await pair(link_of(scripted))
    async with bridged() as http:
        yield http


@pytest.fixture
def other(stand_in):
    service = stand_in().remembered()
    service.description["interfaces"] += [
        {"kind": "openai", "version": "chat", "url": "/o"},
        {"kind": "ollama", "version": "1", "url": "/l"},
    ]
    return service


def chat(text, **fields):
    return {"model": MODEL, "messages": [{"role": "user", "content": text}], **fields}


async def test_both_interfaces_work_without_a_token(bridge):
    assert (await bridge.head("/")).status_code == 200
    reply = await bridge.post("/v1/chat/completions", json=chat("Hello there"))
    assert reply.json()["choices"][0]["message"]["content"] == "Hello there"
    lines = (await bridge.post("/api/chat", json=chat("Hello there"))).text.splitlines()
    assert "".join(json.loads(line)["message"]["content"] for line in lines) == "Hello there"
    missing = await bridge.get("/v1/models/no/such:model")
    assert (missing.status_code, missing.json()["error"]["code"]) == (404, "model_not_found")


async def test_an_answer_streams_and_stops_when_the_application_leaves(bridge, scripted):
    owner = scripted.owner()
    request = chat(script("first", {"sleep": 600}), stream=True)
    async with bridge.stream("POST", "/v1/chat/completions", json=request) as reply:
        async for line in (lines := reply.aiter_lines()):
            if "first" in line:
                break
        assert owner.get("/lmsp/v1/status").json()["load"]["running"] == 1
        await lines.aclose()
    async with asyncio.timeout(30):
        while owner.get("/lmsp/v1/status").json()["load"]["running"]:
            await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "rebound.example:11434"}, "host_not_allowed"),
        ({"Host": "localhost.example"}, "host_not_allowed"),
        ({"Origin": "https://example.org"}, "origin_not_allowed"),
        ({"Origin": "http://localhost:3000"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"Sec-Fetch-Site": "cross-site"}, "origin_not_allowed"),
    ],
)
async def test_a_web_page_cannot_use_it(other, headers, code):
    async with bridged() as bridge:
        reply = await bridge.post("/api/chat", json={}, headers=headers)
    assert (reply.status_code, reply.json()["code"], other.requests) == (403, code, [])
    assert "access-control-allow-origin" not in reply.headers


async def test_an_allowed_origin_is_answered_and_only_the_bridges_token_goes_on(other):
    other.replies["GET /o/models?limit=1"] = {"data": []}
    headers = {"Origin": PAGE, "Authorization": "Bearer sk-for-another", "Cookie": "a=b"}
    async with bridged() as bridge:
        asked = await bridge.options("/v1/models", headers=headers)
        reply = await bridge.get("/v1/models?limit=1", headers=headers)
    assert (asked.status_code, reply.json()) == (204, {"data": []})
    assert reply.headers["access-control-allow-origin"] == PAGE
    sent = other.requests[-1].headers
    assert sent.get_all("authorization") == [f"Bearer {TOKEN}"]
    assert (sent["origin"], sent["cookie"]) == (None, None)


async def test_it_leads_nowhere_but_to_the_two_interfaces(other):
    async with bridged() as bridge:
        for path in "/lmsp/v1/devices/self", "/v1/%2e%2e/x/models", "/api/..%2F..%2Fx/models":
            assert (await bridge.get(path)).status_code == 404
    assert not other.requests


async def test_a_lost_service_is_an_error_in_the_callers_format(other):
    def cut(media, body):
        return 200, {"Content-Type": media, "Content-Length": "999"}, body

    other.replies["POST /l/api/chat"] = cut("application/x-ndjson", b'{"a": 1}\n{"ha')
    other.replies["POST /o/responses"] = cut("text/event-stream", b"data: 1\n\nevent: x\ndata: {")
    async with bridged() as bridge:
        whole, error = map(json.loads, (await bridge.post("/api/chat")).text.splitlines())
        assert (whole, error["code"]) == ({"a": 1}, "unreachable")
        whole, error, _ = (await bridge.post("/v1/responses")).text.split("\n\n")
        assert (whole, json.loads(error[6:])["error"]["code"]) == ("data: 1", "unreachable")
        other.close()
        reply = await bridge.get("/api/tags")
    assert reply.status_code == 503
    assert reply.json()["error"].startswith("Cannot find Other")
