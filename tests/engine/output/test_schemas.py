import datetime
import json
import pathlib
import socket
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, TypeAdapter

from appliance.engine.output.schemas import MAX_PROPERTIES
from appliance.protocol.errors import Problem
from tests.engine.output.kit import schema_format, speaker


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None"


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # noqa: E501
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def say(text, schema, **fields):
    return speaker().say(text, format=schema_format(schema), **fields)


def refusal(schema):
    with pytest.raises(Problem) as caught:
        speaker().start(format=schema_format(schema))
    assert caught.value.code == "invalid_schema"
    return caught.value.detail


@pytest.mark.parametrize(
    "kind",
    [
        UUID4,
        pathlib.Path,
        datetime.date,
        datetime.time,
        set[Annotated[int, Field(ge=0, lt=10**9)]],
        tuple[int, str],
        dict[Literal["a", "b"], bool],
        dict[Annotated[str, Field(pattern="^a")], bool],
        Annotated[float, Field(gt=0, le=1)],
        Annotated[Cat | Dog, Field(discriminator="kind")],
        Dog,
    ],
    ids=str,
)
def test_whatever_the_masks_allow_is_valid_for_pydantic(kind):
    adapter = TypeAdapter(kind)
    fields = {"format": schema_format(adapter.json_schema()), "reasoning": False}
    for seed in range(3):
        result = speaker().say(speaker().babble(seed, **fields), **fields)
        assert result.stop_reason == "stop"
        adapter.validate_json(result.text)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
        ({"type": "string", "pattern": ZOD_EMAIL}, "a.b@c.de", "a..b@c.de"),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "1.5", "."),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5, 1),
        ({"type": "integer", "not": {"const": 3}}, 2, 3),
        ({"type": "string", "pattern": r"^(.)\1$"}, "aa", "ab"),
        ({"patternProperties": {"a": {"const": 1}, "b": True}}, {"ab": 1}, {"ab": 2}),
        ({"pattern": "(x+x+)+y", "minLength": 50, "maxLength": 300}, "x" * 50 + "y", "x" * 51),
        ({"allOf": [{"pattern": f"a{n}"} for n in range(40)]}, 1, "a1"),
        ({"type": "string", "pattern": r"^(?=(a+)+\1$)"}, "aa", "a" * 200 + "b"),
    ],
)
def test_what_no_grammar_can_hold_is_checked_at_the_end(schema, good, bad):
    assert speaker().may_say(json.dumps(good), format=schema_format(schema))
    assert json.loads(say(json.dumps(good), schema).text) == good
    assert speaker().may_say(json.dumps(bad), format=schema_format(schema))
    with pytest.raises(Problem, match="breaks the rule") as caught:
        say(json.dumps(bad), schema)
    assert caught.value.code == "invalid_output"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a@b.cd", "ab"),
        ({"type": "string", "pattern": r"^[\w-.]+$"}, "a-b.c", "a b"),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 2.5, -1),
        ({"type": "array", "minItems": 1.0}, [1], []),
        ({**DRAFT_7, "type": "array", "items": [{"type": "string"}]}, ["a"], [1]),
        ({"properties": {"a": {"const": 1}, "b": {"$ref": "#/properties/a"}}}, {"b": 1}, {"b": 2}),
        ({"allOf": [{"properties": {"a": {"const": 1}}}, {"required": ["b"]}]}, {"b": 1}, {}),
        ({"type": "object", "properties": {"a": True}}, {"a": 1}, {"a": 1, "b": 1}),
        ({"type": "object", "properties": {"$ref": {"const": {"id": 1}}}}, {"$ref": {"id": 1}}, 1),
    ],
)
def test_schemas_as_zod_writes_them_are_held_by_grammar(schema, good, bad):
    assert speaker().may_say(json.dumps(good), format=schema_format(schema))
    assert say(json.dumps(good), schema).stop_reason == "stop"
    assert not speaker().may_say(json.dumps(bad), format=schema_format(schema))


def test_the_most_properties_that_a_schema_may_have_may_all_be_optional():
    properties = {f"k{number}": {"type": "null"} for number in range(MAX_PROPERTIES)}
    assert speaker().may_say('{"k1400": null}', format=schema_format({"properties": properties}))


def test_json_mode_gives_an_object():
    assert speaker().may_say('{"a": [1, {}]}', format={"type": "json"})
    assert not speaker().may_say("[1]", format={"type": "json"})


def test_keys_and_separators_are_forced():
    answer = speaker().start(format=schema_format(Cat.model_json_schema()), reasoning=False)
    assert b"".join(map(speaker().vocabulary.piece, answer.forced())) == b'{"kind": "cat"}'


def test_an_answer_that_a_limit_cuts_is_not_reported_as_complete():
    assert say('{"kind": "c', Cat.model_json_schema(), cut=True).stop_reason == "length"


def test_an_answer_that_a_stop_string_cuts_is_not_reported_as_complete():
    with pytest.raises(Problem, match="stop string"):
        say('{"kind": "cat"}', Cat.model_json_schema(), stop="cat")


def test_the_arguments_of_a_forced_call_are_checked_too():
    tool = {"name": "f", "parameters": {"properties": {"a": {"uniqueItems": True}}}}
    call = '<tool_call>\n{"name": "f", "arguments": {"a": [1, 1]}}\n</tool_call>'
    with pytest.raises(Problem, match="uniqueItems of the parameters of the tool f"):
        speaker().say(call, tools=[tool], tool_choice="required")


@pytest.mark.parametrize("keyword", ["$ref", "$schema"])
def test_a_remote_schema_is_never_fetched(keyword):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        refusal({keyword: f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"})
        with pytest.raises(BlockingIOError):
            server.accept()


def chain(length, link):
    steps = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**steps, str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "text"}, "#/type"),
        ({"type": "string", "pattern": "("}, "#/pattern"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "No output"),
        ({"$ref": "#/$defs/missing"}, "point into the schema"),
        ({"$ref": "#"}, "circle"),
        ({"description": "x" * 300_000}, "262144 allowed"),
        ({"properties": dict.fromkeys(map(str, range(6000)), True)}, "1500 allowed"),
        (chain(1500, lambda link: {"items": link}), "600 by references"),
        (chain(3000, dict), "chain"),
        (chain(20, lambda link: {"allOf": [link, link]}), "applies more than"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused_with_the_reason(schema, reason):
    assert reason in refusal(schema)
