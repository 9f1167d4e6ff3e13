"""What holds for any request, and for any answer however it is cut."""

import copy
import json
from contextlib import suppress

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
from appliance.protocol.requests import ResponseRequest
from appliance.protocol.responses import Response

ODD_VALUES = [None, True, -1, 0.5, 10**400, 1e308, "", "x", [], [None], [[]], {}, {"type": []}]
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
CALL = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}], "images": ["AAAA"]},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "b"},
]
CHAT = {"messages": MESSAGES, "tools": [{"type": "function", "function": FUNCTION}]}
NAMED = {"type": "function", "function": {"name": "f"}}
OPTIONS = {"options": {"top_k": 1, "num_predict": 1, "repeat_last_n": 1, "seed": 1, "top_p": 1}}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:,AAAA"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    ],
    "tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION]}, {"type": "web_search"}],
    "tool_choice": {"type": "function", "name": "f", "namespace": "n"},
    "text": {"format": {"type": "json_schema", "schema": {}}},
}
ENDPOINTS = [
    (chat_request.ChatBody, chat_request.to_request, CHAT | {"tool_choice": NAMED}),
    (completions.CompletionBody, completions.to_request, {"prompt": ["a"]}),
    (embeddings.EmbeddingsBody, embeddings.to_request, {"input": ["a"]}),
    (
        responses_request.ResponseBody,
        lambda body: responses_request.to_request(body, {}),
        RESPONSES,
    ),
    (ollama_request.ChatBody, ollama_request.to_request, CHAT | OPTIONS),
    (ollama_request.GenerateBody, ollama_request.to_request, {"prompt": "a"}),
    (ollama_embeddings.EmbedBody, ollama_embeddings.to_request, {"input": ["a"]}),
]


def places_in(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@pytest.mark.parametrize(("shape", "convert", "good"), ENDPOINTS)
def test_an_odd_value_anywhere_converts_or_is_a_problem(shape, convert, good):
    body = dict.fromkeys(shape.model_fields) | {"model": "m"} | copy.deepcopy(good)
    assert convert(validate(shape, body)).model == "m"
    for holder, key in places_in(body):
        original = holder[key]
        for holder[key] in ODD_VALUES:
            with suppress(Problem):
                parsed = validate(shape, body)
                if not (shape is ollama_request.ChatBody and ollama_request.only_loads(parsed)):
                    convert(parsed).model_dump_json()
        holder[key] = original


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
