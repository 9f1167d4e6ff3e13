"""The Responses API, through the SDK."""

import json

import openai
import pytest
from pydantic import BaseModel

from tests.support.scripted import MODEL, counted, script
from tests.support.sdks import openai_client, says
from tests.support.service import Service, wait_until

SHOW = script({"show": "request"})
EVERY_KIND = script(
    {"reasoning": "Let me "},
    {"reasoning": "see."},
    "One ",
    "moment.",
    {"call": "Weather", "arguments": {"city": "Oslo"}},
)


class Weather(BaseModel):
    city: str


@pytest.fixture
def respond(openai_sdk):
    return lambda given, **fields: openai_sdk.responses.create(model=MODEL, input=given, **fields)


def text_of(events):
    return "".join(e.delta for e in events if e.type == "response.output_text.delta")


def test_a_stream_has_the_full_sequence_and_agrees_with_what_is_stored(openai_sdk, respond):
    events = list(respond(EVERY_KIND, stream=True))
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", *["reasoning_text.delta"] * 2),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", *["output_text.delta"] * 2),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done"),
        "completed",
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    assert [e.item for e in events if e.type == "response.output_item.done"] == final.output
    assert (final.output_text, final.usage.input_tokens_details.cached_tokens) == ("One moment.", 4)
    assert openai_sdk.responses.retrieve(final.id) == final


def test_the_helpers_parse_calls_and_schemas(openai_sdk):
    tools = [openai.pydantic_function_tool(Weather)]
    with openai_sdk.responses.stream(model=MODEL, input=EVERY_KIND, tools=tools) as stream:
        assert stream.get_final_response().output[2].parsed_arguments == Weather(city="Oslo")
    parsed = openai_sdk.responses.parse(model=MODEL, input='{"city": "Rome"}', text_format=Weather)
    assert parsed.output_parsed == Weather(city="Rome")
    assert parsed.text.format.schema_["required"] == ["city"]


def test_the_limit_leaves_a_response_incomplete(respond):
    *_, last = respond("a b c", max_output_tokens=2, stream=True)
    assert last.type == "response.incomplete"
    for response in (last.response, respond("a b c", max_output_tokens=2)):
        assert response.status == response.output[0].status == "incomplete"
        assert response.incomplete_details.reason == "max_output_tokens"


def test_a_conversation_continues_from_a_stored_response(respond):
    first = respond("Hello", instructions="Only once.")
    second = respond(SHOW, previous_response_id=first.id)
    seen = json.loads(second.output_text)
    assert [item["role"] for item in seen["input"]] == ["user", "assistant", "user"]
    assert "instructions" not in seen
    assert second.previous_response_id == first.id


def test_an_item_reference_stands_for_the_stored_item(respond):
    output = respond(EVERY_KIND).output
    references = [{"type": "item_reference", "id": item.id} for item in output]
    by_reference = json.loads(respond([*says(SHOW), *references]).output_text)["input"]
    assert by_reference[1]["text"] == "Let me see."
    assert by_reference[3] == json.loads(respond([*says(SHOW), *output]).output_text)["input"][3]
    for absent in ("msg_123", output[0].id + "9"):
        with pytest.raises(openai.NotFoundError):
            respond([{"id": absent}])
    with pytest.raises(openai.BadRequestError, match="twice"):
        respond(references * 2)


def test_a_response_is_gone_when_deleted_unstored_or_anothers(scripted, openai_sdk, respond):
    stored, deleted, unstored = respond("a"), respond("b"), respond("c", store=False)
    openai_sdk.responses.delete(deleted.id)
    with openai_client(scripted, scripted.token()) as other:
        for client, gone in ((openai_sdk, deleted), (openai_sdk, unstored), (other, stored)):
            for call in (client.responses.retrieve, client.responses.cancel):
                with pytest.raises(openai.NotFoundError):
                    call(gone.id)
            with pytest.raises(openai.NotFoundError):
                client.responses.create(model=MODEL, input=[{"id": gone.output[0].id}])


def test_a_turn_as_codex_sends_it_offers_the_functions_and_leaves_out_hosted_tools(respond):
    function = {"type": "function", "name": "run", "strict": False, "parameters": {}}
    codex = {
        "tools": [
            function,
            {"type": "namespace", "name": "goals", "description": "", "tools": [function]},
            {"type": "web_search", "external_web_access": False},
        ],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "prompt_cache_key": "thread",
        "extra_body": {"client_metadata": {"turn_id": "1"}},
    }
    first = respond(script({"reasoning": "Hm."}, {"call": "goals.run", "arguments": {}}), **codex)
    call = first.output[1]
    assert (call.namespace, call.name) == ("goals", "run")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done"}
    seen = json.loads(respond([*says(SHOW), *first.output, result], **codex).output_text)
    assert [tool["name"] for tool in seen["tools"]] == ["run", "goals.run"]
    assert seen["input"][1:] == [
        {"text": "Hm."},
        {"id": call.call_id, "name": "goals.run", "arguments": "{}"},
        {"call_id": call.call_id, "content": "Done"},
    ]
    assert seen["disk_cache"] is False


def test_a_silent_stream_is_kept_alive_by_events_that_the_helper_takes(openai_sdk):
    late = script("Well", {"sleep": 0.6}, ", yes.")
    with openai_sdk.responses.stream(model=MODEL, input=late) as stream:
        events = list(stream)
    assert [event.type for event in events].count("response.in_progress") > 1
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [e.snapshot for e in events if e.type == "response.output_text.delta"][
        -1
    ] == "Well, yes."


def test_an_error_in_mid_stream_raises_and_is_followed_by_the_failed_response(scripted, respond):
    failing = script("Half", {"fail": "upstream_error"})
    with pytest.raises(openai.APIError, match="said to fail") as caught:
        list(respond(failing, stream=True))
    assert caught.value.code == "upstream_error"
    body = {"model": MODEL, "input": failing, "stream": True}
    last = scripted.device().post("/v1/responses", json=body).text.split("data: ")[-1]
    failed = openai.types.responses.ResponseFailedEvent.model_validate_json(last).response
    assert (failed.status, failed.output_text, failed.error.code) == (
        "failed",
        "Half",
        "server_error",
    )


def test_a_background_response_is_an_lmsp_task(scripted):
    token = scripted.token()
    with openai_client(scripted, token) as client:
        begun = client.responses.create(
            model=MODEL, input=script({"sleep": 0.1}, "a"), background=True
        )
        assert begun.status in ("queued", "in_progress")
        wait_until(lambda: client.responses.retrieve(begun.id).status == "completed")
        done = client.responses.retrieve(begun.id)
    assert (done.output_text, done.background) == ("a", True)
    (task,) = scripted.http(token).get("/lmsp/v1/tasks").json()["data"]
    assert task["result"]["id"] == begun.id


def test_a_background_stream_resumes_after_any_event(openai_sdk, respond):
    events = list(respond(EVERY_KIND, background=True, stream=True))
    assert [event.type for event in events[:3]] == [
        "response.created",
        "response.queued",
        "response.in_progress",
    ]
    response_id = events[0].response.id
    assert list(openai_sdk.responses.retrieve(response_id, stream=True)) == events
    for after in (0, 5, len(events) - 2, len(events) - 1):
        rest = openai_sdk.responses.retrieve(response_id, stream=True, starting_after=after)
        assert list(rest) == events[after + 1 :]
    with openai_sdk.responses.stream(response_id=response_id, starting_after=5) as stream:
        assert stream.get_final_response().output_text == "One moment."


def test_a_cancelled_background_response_keeps_what_it_had(openai_sdk, respond):
    stream = respond(script("Half", {"sleep": 600}), background=True, stream=True)
    response_id = next(stream).response.id
    next(event for event in stream if event.type == "response.output_text.delta")
    cancelled = openai_sdk.responses.cancel(response_id)
    assert (cancelled.status, cancelled.output_text) == ("cancelled", "Half")
    assert list(stream)[-1].response == cancelled == openai_sdk.responses.cancel(response_id)


def test_only_a_background_response_is_cancelled_or_streamed_again(openai_sdk, respond):
    plain = respond("a")
    with pytest.raises(openai.BadRequestError, match="background"):
        openai_sdk.responses.cancel(plain.id)
    with pytest.raises(openai.BadRequestError, match="background"):
        openai_sdk.responses.retrieve(plain.id, stream=True)


@pytest.mark.slow
def test_a_background_stream_raises_at_a_stop_and_resumes_after_it(tmp_path):
    with Service(tmp_path, scripted=True) as service:
        client = openai_client(service, service.token())
        slow = script({"count": 5}, {"sleep": 3}, "end")
        stream = client.responses.create(model=MODEL, input=slow, background=True, stream=True)
        events = [next(stream) for _ in range(7)]
        service.stop()
        with pytest.raises(openai.APIError, match="stopping"):
            events.extend(stream)
        service.start()
        after = events[-1].sequence_number
        events += client.responses.retrieve(
            events[0].response.id, stream=True, starting_after=after
        )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert text_of(events) == events[-1].response.output_text == counted(5) + "end"
