"""The client assumes nothing of a service but what its description says."""

import json
import time

import pytest

from appliance.client import Unreachable, connect, connection, discover, examine
from appliance.protocol.errors import Problem
from appliance.protocol.requests import ResponseRequest
from tests.support.laptop import TOKEN

REQUEST = ResponseRequest(model="m", input="Hello")
BEGUN = {"id": "t", "model": "m", "status": "running", "created_at": "2027-01-01T00:00:00Z"}
TASK = BEGUN | {"kind": "response"}
DONE = BEGUN | {"status": "completed", "output_text": "ab"}
LAST = {"type": "response.completed", "response": DONE}


def delta(text):
    return {"type": "response.output_text.delta", "delta": text, "new_field": 1}


def stream(first_id, *events, tail=""):
    blocks = (f"id: {n}\r\ndata: {json.dumps(e)}\r\n\r\n" for n, e in enumerate(events, first_id))
    return 200, {"Content-Type": "text/event-stream"}, f": wait\n\n{''.join(blocks)}{tail}".encode()


def in_turn(*replies):
    remaining = iter(replies)
    return lambda request: next(remaining)


async def test_it_pairs_and_calls_at_the_urls_given_in_the_shared_version(stand_in):
    service = stand_in()
    service.description |= {"versions": ["2.0", "1.0"], "unknown": [1]}
    service.description["interfaces"] = [
        {"kind": "lmsp", "version": "2.0", "url": "/two"},
        {"kind": "lmsp", "version": "1.0", "url": "/grpc", "transport": "grpc"},
        {"kind": "lmsp", "version": "1.0", "url": "/x/"},
    ]
    [found] = await discover(service.address)
    await (await examine(found)).accept("Their-own code", "laptop")
    async with await connect() as client:
        await client.models()
    assert service.secrets == ["POST /hello", "GET /x/models"]
    assert b'"Their-own code"' in service.requests[1].body
    assert service.requests[-1].headers["authorization"] == f"Bearer {TOKEN}"


async def test_no_shared_version_is_said_plainly(stand_in):
    stand_in().remembered().description["versions"] = ["2.0"]
    async with await connect() as client:
        with pytest.raises(Problem, match=r"speaks LMSP 2\.0"):
            await client.models()


async def test_only_advertised_capabilities_are_used(stand_in):
    service = stand_in().remembered()
    service.description["capabilities"] = {"streaming": True, "tasks": True}
    service.replies["POST /x/tasks"] = TASK
    service.replies["GET /x/tasks/t"] = TASK | {"status": "completed", "result": DONE}
    async with await connect() as client:
        with pytest.raises(Problem, match="model_management"):
            await client.load("m")
        with pytest.raises(Problem, match="conversations"):
            await client.respond(REQUEST.model_copy(update={"previous_response_id": "r"}))
        [ending] = [event async for event in client.follow((await client.submit(REQUEST)).id)]
    assert (ending.type, ending.response.output_text) == ("response.completed", "ab")
    assert service.secrets == ["POST /x/tasks", "GET /x/tasks/t"]
    assert json.loads(service.requests[-2].body)["request"]["store"] is False


async def test_the_description_is_read_again_after_a_failure_and_after_a_while(
    stand_in, monkeypatch
):
    service = stand_in().remembered()
    interface = service.description["interfaces"][0]
    service.replies |= {"GET /y/models": {"data": []}, "GET /z/models": {"data": []}}
    async with await connect() as client:
        await client.models()
        interface["url"] = "/y"
        with pytest.raises(Problem, match="404 Not Found"):
            await client.task("t")
        await client.models()
        interface["url"] = "/z"
        await client.models()
        later = time.monotonic() + 61
        monkeypatch.setattr(connection, "time", type("Clock", (), {"monotonic": lambda: later}))
        await client.models()
    assert [line[4:6] for line in service.secrets] == ["/x", "/x", "/y", "/y", "/z"]


async def test_a_task_resumes_after_the_last_whole_event(stand_in):
    service = stand_in().remembered()
    service.replies["GET /x/tasks/t/events"] = in_turn(
        stream(1, delta("a"), {"type": "response.novelty"}, tail='id: 3\ndata: {"type": "resp'),
        (502, {}, b"Bad gateway"),
        stream(3, delta("b"), LAST),
    )
    losses = []
    async with await connect() as client:
        events = [event async for event in client.follow("t", on_lost=losses.append)]
    assert [getattr(event, "delta", "end") for event in events] == ["a", "b", "end"]
    asked = [one.headers["last-event-id"] for one in service.requests if "events" in one.line]
    assert (asked, len(losses)) == ([None, "1", "1"], 1)


async def test_following_ends_when_patience_does(stand_in):
    stand_in().remembered().close()
    async with await connect() as client:
        with pytest.raises(Unreachable, match="Cannot find Other"):
            await anext(client.follow("t", patience=0))


async def test_a_stream_that_keeps_closing_at_once_uses_up_the_patience(stand_in):
    stand_in().remembered().replies["GET /x/tasks/t/events"] = stream(1)
    async with await connect() as client:
        with pytest.raises(Unreachable, match="closed the stream"):
            await anext(client.follow("t", patience=0.05))


async def test_only_a_request_that_is_safe_to_repeat_is_repeated(stand_in):
    service = stand_in().remembered()
    service.replies |= {"POST /x/tasks": in_turn(None, TASK), "POST /x/responses": None}
    async with await connect() as client:
        assert (await client.submit(REQUEST)).id == "t"
        with pytest.raises(Unreachable):
            await client.respond(REQUEST)
    assert service.secrets == ["POST /x/tasks", "POST /x/tasks", "POST /x/responses"]
    first, second = (
        one.headers["idempotency-key"] for one in service.requests if "tasks" in one.line
    )
    assert first == second is not None


async def test_a_reply_of_the_wrong_shape_is_a_problem(stand_in):
    service = stand_in().remembered()
    service.replies["GET /x/models"] = {"data": "none"}
    service.replies["GET /x/tasks/t/events"] = stream(1, {"type": "response.completed"})
    async with await connect() as client:
        for call in client.models(), anext(client.follow("t")):
            with pytest.raises(Problem) as raised:
                await call
            assert raised.value.code == "invalid_reply"
