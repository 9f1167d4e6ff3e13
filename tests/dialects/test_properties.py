"""What holds for any request, and for any answer however it is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.core.draft import choice_of
from appliance.dialects.ollama import embeddings as ollama_embeddings
from appliance.dialects.ollama import request as ollama_request
from appliance.dialects.openai import completions, embeddings
from appliance.dialects.openai.chat import request as chat_request
from appliance.dialects.openai.responses import request as responses_request
from appliance.dialects.openai.responses.events import ResponseStream
from appliance.protocol.base import now, validate
from appliance.protocol.errors import Problem
from appliance.protocol.events import (
    ReasoningDelta,
    ResponseCreated,
    ResponseEnded,
    TextDelta,
    ToolCalled,
)
from appliance.protocol.items import ToolCall
from appliance.protocol.json_text import parse_json
from appliance.protocol.requests import ResponseRequest
from appliance.protocol.responses import Response
from tests.fuzz.bodies import BODIES
from tests.fuzz.damage import CHANCE, mutate, variants

PICTURED = {"messages": [{"role": "user", "content": [], "images": ["AAAA"]}]}
IMAGE_PART = {"type": "input_image", "image_url": "data:,AAAA"}


def from_ollama(body):
    return None if ollama_request.only_loads(body) else ollama_request.to_request(body)


def from_responses(body):
    return responses_request.to_request(body, {})


ENDPOINTS = [
    (chat_request.ChatBody, chat_request.to_request, BODIES["/v1/chat/completions"]),
    (completions.CompletionBody, completions.to_request, BODIES["/v1/completions"]),
    (embeddings.EmbeddingsBody, embeddings.to_request, BODIES["/v1/embeddings"]),
    (responses_request.ResponseBody, from_responses, BODIES["/v1/responses"]),
    (
        responses_request.ResponseBody,
        from_responses,
        {"model": "m", "input": [{"role": "user", "content": [IMAGE_PART]}]},
    ),
    (ollama_request.ChatBody, from_ollama, BODIES["/api/chat"]),
    (ollama_request.ChatBody, from_ollama, PICTURED | {"model": "m"}),
    (ollama_request.GenerateBody, from_ollama, BODIES["/api/generate"]),
    (ollama_embeddings.EmbedBody, ollama_embeddings.to_request, BODIES["/api/embed"]),
]


def converts_or_is_a_problem(shape, convert, body):
    """What it converts to must come through the pipe to a worker, and the store, as it is."""
    try:
        request = convert(validate(shape, parse_json(json.dumps(body).encode())))
    except Problem as problem:
        return problem.status == 400
    if request is None:
        return True
    return (
        type(request).model_validate_json(request.model_dump_json()).model_dump()
        == request.model_dump()
    )


@pytest.mark.parametrize(("shape", "convert", "good"), ENDPOINTS)
def test_an_odd_value_anywhere_converts_or_is_a_problem(shape, convert, good):
    good = dict.fromkeys(shape.model_fields) | good
    assert convert(validate(shape, good)).model == good["model"]
    for body in variants(good):
        assert converts_or_is_a_problem(shape, convert, body), body


@given(CHANCE)
def test_a_request_with_several_faults_converts_or_is_a_problem(chance):
    for shape, convert, good in ENDPOINTS:
        body = mutate(dict.fromkeys(shape.model_fields) | good, chance)
        assert converts_or_is_a_problem(shape, convert, body), body


TEXTS = st.sampled_from(["", "a", " é\n", "\u2028"])
DELTAS = st.lists(
    st.builds(TextDelta, delta=TEXTS, logprobs=st.none())
    | st.builds(ReasoningDelta, delta=TEXTS)
    | st.just(ToolCalled(call=ToolCall(id="c", name="n.f", arguments="{}"))),
    max_size=8,
)


@given(DELTAS, st.integers(-1, 30))
def test_streamed_items_are_the_final_ones_and_a_replay_is_the_rest(deltas, after):
    request = ResponseRequest(model="m", input="a")
    begun = Response(id="resp_1", model="m", status="running", created_at=now())
    outcome = dict(choice_of(deltas, "stop", logprobs=False)) | {"status": "completed"}
    ended = begun.model_copy(update=outcome)
    last = ResponseEnded(type="response.completed", response=ended)

    def converted(state, after):
        stream = ResponseStream(request, state, after)
        text = b"".join(
            map(stream.encode, [ResponseCreated(response=begun), *deltas, last])
        ).decode()
        return [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data:")]

    events = converted(begun, -1)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert converted(ended, after) == events[after + 1 :]
