"""Schemas, tools and stop strings through the running service, with a real model."""

import json
import re
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from tests.engine.output.kit import schema_format
from tests.support import models
from tests.support.service import Service, events, text_in

pytestmark = pytest.mark.slow


class Address(BaseModel):
    city: str = Field(max_length=20)
    postcode: str = Field(pattern=r"^\d{4}$")


class Person(BaseModel):
    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)
    role: Literal["admin", "user"]
    address: Address


ZOD_CONTACT = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "user": {"type": "string", "pattern": r"^(?!\.)[a-z.]{3,8}$"},
        "age": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        "born": {"type": "string", "format": "date"},
    },
    "required": ["user", "age", "born"],
    "additionalProperties": False,
}
REGISTER = {
    "name": "register",
    "description": "Saves a person.",
    "parameters": Person.model_json_schema(),
}
ASK = {"model": "chat", "input": "Ada, 36, is an admin in Oslo 0150. Describe her.", "seed": 1}
IN_SCHEMA = ASK | {"format": schema_format(Person.model_json_schema())}
IN_CALL = ASK | {"tools": [REGISTER], "tool_choice": {"name": "register"}}


@pytest.fixture(scope="module")
def device(live):
    return live.device()


def respond(device, request):
    reply = device.post("/lmsp/v1/responses", json={"max_output_tokens": 150, **request})
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_an_answer_fits_a_schema_from_pydantic(device):
    response = respond(device, IN_SCHEMA)
    assert response["stop_reason"] == "stop"
    Person.model_validate_json(response["output_text"])


def test_an_answer_fits_a_schema_from_zod(device):
    request = ASK | {"format": schema_format(ZOD_CONTACT), "temperature": 0}
    contact = json.loads(respond(device, request)["output_text"])
    assert list(contact) == ["user", "age", "born"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\d", contact["born"])


def test_json_mode_gives_an_object(device):
    request = ASK | {"input": 'Repeat: {"a": 1}', "format": {"type": "json"}, "temperature": 0}
    assert isinstance(json.loads(respond(device, request)["output_text"]), dict)


def test_output_that_breaks_a_rule_beyond_the_grammar_is_an_error(device):
    schema = {
        "items": {"const": 1},
        "type": "array",
        "minItems": 2,
        "maxItems": 2,
        "uniqueItems": True,
    }
    reply = device.post("/lmsp/v1/responses", json=ASK | {"format": schema_format(schema)})
    assert (reply.status_code, reply.json()["code"]) == (422, "invalid_output")


def test_a_bad_schema_is_refused_before_a_stream_begins(device):
    request = ASK | {"format": schema_format({"type": "text"}), "stream": True}
    reply = device.post("/lmsp/v1/responses", json=request)
    assert (reply.status_code, reply.json()["code"]) == (400, "invalid_schema")


def test_a_forced_call_is_made_and_its_result_is_read(device):
    first = respond(device, IN_CALL)
    [call] = first["output"]
    assert (first["stop_reason"], call["name"]) == ("tool_calls", "register")
    Person.model_validate_json(call["arguments"])
    result = {"type": "tool_result", "call_id": call["id"], "content": "Her number is 4711."}
    question = {"role": "user", "content": "What is her number?"}
    follow_up = {"input": [result, question], "previous_response_id": first["id"], "temperature": 0}
    second = respond(device, IN_CALL | follow_up | {"tool_choice": "none", "max_output_tokens": 30})
    assert "4711" in second["output_text"]


def test_a_call_that_the_limit_cuts_is_not_delivered(device):
    response = respond(device, IN_CALL | {"max_output_tokens": 20})
    assert (response["stop_reason"], response["output"]) == ("length", [])


def test_a_stop_string_ends_the_answer_and_its_beginning_is_delivered(device):
    request = {"model": "chat", "input": "1, 2, 3, 4,", "raw": True, "temperature": 0}
    assert respond(device, request | {"stop": ", 7"})["output_text"] == " 5, 6"
    assert (
        respond(device, request | {"stop": ", 7", "max_output_tokens": 3})["output_text"] == " 5,"
    )


def test_characters_of_several_tokens_arrive_whole(device):
    text = "🌸 مرحبا 東京"
    request = ASK | {"format": schema_format({"const": text}), "stream": True}
    with device.stream("POST", "/lmsp/v1/responses", json=request) as reply:
        seen = list(events(reply))
    assert text_in(seen) == seen[-1][1]["response"]["output_text"] == f'"{text}"'


def test_tasks_killed_inside_a_schema_and_a_call_finish_rightly(tmp_path):
    class Crowd(BaseModel):
        people: list[Person] = Field(min_length=3, max_length=3)

    chat, schema = models.starter(), Crowd.model_json_schema()
    requests = [
        IN_CALL | {"model": chat.stem, "tools": [{"name": "register", "parameters": schema}]},
        ASK | {"model": chat.stem, "format": schema_format(schema)},
    ]
    with Service(tmp_path, models=[chat]) as service:
        device = service.device()

        def start(request):
            reply = device.post("/lmsp/v1/tasks", json={"kind": "response", "request": request})
            return f"/lmsp/v1/tasks/{reply.json()['id']}"

        # Its prompt is in the cache after this, so the call keeps pace with the answer.
        respond(device, requests[0] | {"max_output_tokens": 1})
        call, answer = map(start, requests)
        with device.stream("GET", f"{answer}/events") as reply:
            before = [event for event, _ in zip(events(reply), range(10), strict=False)]
            assert device.get(call).json()["status"] == "running"
            service.kill()
        service.start()
        ended = {}
        for task in (call, answer):
            with device.stream("GET", f"{task}/events") as reply:
                ended[task] = list(events(reply))

    assert ended[answer][:10] == before
    Crowd.model_validate_json(text_in(ended[answer]))
    [made] = ended[call][-1][1]["response"]["output"]
    Crowd.model_validate_json(made["arguments"])
