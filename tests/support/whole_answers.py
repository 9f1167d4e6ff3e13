"""Requests to the real model whose answers show a token that was lost or repeated."""

import json

import jsonschema_rs

from tests.support.lmsp import follow, task
from tests.support.service import text_in

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 24}, "wild": {"type": "boolean"}},
    "required": ["name", "wild"],
    "additionalProperties": False,
}
RECORD = {"format": {"type": "json_schema", "schema": SCHEMA}}


def exactly(tokens):
    """Token 2 ends this model's turn. Without it, and the two beside it, it runs to the limit."""
    return {"logit_bias": dict.fromkeys("012", -100), "max_output_tokens": tokens, "logprobs": 0}


def check_record(text):
    jsonschema_rs.validate(SCHEMA, json.loads(text))


def check_response(request, response):
    if "format" in request:
        check_record(response["output_text"])
        return
    tokens = response["logprobs"]
    assert len(tokens) == response["usage"]["output_tokens"] == request["max_output_tokens"]
    spelled = bytes(byte for token in tokens for byte in token["bytes"])
    assert spelled.decode(errors="replace") == response["output_text"]


def check_task(device, task_id, request, seen):
    """`seen` is what a follower got, over all its connections."""
    assert seen == follow(device, task_id), "an event changed"
    assert [number for number, _ in seen] == list(range(1, len(seen) + 1))
    kinds = [event["type"] for _, event in seen]
    assert kinds[-1] == "response.completed", seen[-1]
    assert (kinds[0], kinds.count("response.created")) == ("response.created", 1)
    response = task(device, task_id)["result"]
    assert response["output_text"] == text_in(seen)
    check_response(request, response)
