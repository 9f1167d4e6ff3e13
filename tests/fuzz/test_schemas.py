"""Schemas made by chance, through the grammar and the parser of every family."""

import json

import jsonschema_rs
from hypothesis import given, note
from hypothesis import strategies as st

from appliance.protocol.errors import Problem
from tests.engine.output.kit import NAMES, schema_format, speaker
from tests.fuzz.damage import CHANCE, cases, mutate

# As in tools that were made from OpenAPI documents, command lines and spreadsheets.
KEYS = [
    *("a", "ab", "A", "type", "name", "1", "-n", "$top", "größe", "a.b", "a/b", "xml:lang"),
    *("first name", "ids[]", "filter[name]", "size (cm)", "a,b", "a=b", "it's", 'say "hi"', "a&b"),
    *("date", "date>", "date<=", "{id}"),
]
WORDS = ["", "a", "ab", "1", "true", "null", " a ", "a\nb", "\n", 'a"b', "a\\b", "é", "[1]", "<b>"]
LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -3, "maximum": 40},
    {"type": "number", "minimum": 0, "exclusiveMaximum": 1},
    {"type": "string", "maxLength": 4},
    {"type": "string", "minLength": 1, "maxLength": 20},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "pattern": r"^[a-c]{2}\d$"},
    {"type": "string", "pattern": "^a|b$", "maxLength": 3},
    {"type": "string", "pattern": "[$]\\d", "maxLength": 3},
    {"type": "string", "format": "time"},
    {"type": "string", "format": "uuid"},
    {"type": ["string", "null"], "maxLength": 3},
    {"type": ["integer", "boolean"], "minimum": 0, "maximum": 9},
    {"$ref": "#/$defs/Shared"},
]
# What a grammar holds only in part, and what makes no sense.
RARE = [
    *({"not": {"const": 1}}, {"uniqueItems": True}, {"multipleOf": 0.1}, {"minProperties": 1}),
    *({"if": {"type": "null"}, "then": False}, {"contains": {"const": 1}}, {"nullable": True}),
    *({"propertyNames": {"enum": ["a", 1]}}, {"propertyNames": {"pattern": "^a(?=b)"}}),
    *({"patternProperties": {"^a": {"type": "null"}}}, {"dependentRequired": {"a": ["b"]}}),
    *({"allOf": [{"required": ["a"]}, True]}, {"oneOf": [{"type": "null"}, False]}),
    *({"$ref": "#"}, {"$ref": "#/required"}, {"$ref": "#/default", "default": {"items": 1}}),
    {"$ref": "#/default", "default": {"properties": {"a": {"required": 1, "pattern": 1}}}},
    {"$schema": "http://json-schema.org/draft-04/schema#", "exclusiveMinimum": True, "minimum": 0},
    {"$schema": "http://json-schema.org/draft-07/schema#", "items": [True], "prefixItems": 1},
    # Between tags, the string "1" cannot be told from the number.
    *({"enum": ["1", 2, [1]]}, {"format": "date-time"}, {"format": "email"}, {"maximum": 2**70}),
    *({"pattern": "^a/b\n$"}, {"minItems": 10**9}, {"maxLength": 10**9}, {"minItems": 2.0}),
]


def usual_schema(chance, depth=0):
    """One that a grammar holds in full."""
    match chance.randrange(9) if depth < 3 else 8:
        case 0:
            return usual_object(chance, depth)
        case 1:
            items = usual_schema(chance, depth + 1)
            return {"type": "array", "items": items, "minItems": chance.randrange(2), "maxItems": 2}
        case 2:
            items = [usual_schema(chance, depth + 1) for _ in range(2)]
            return {"type": "array", "prefixItems": items, "minItems": 2, "maxItems": 2}
        case 3:
            return {"anyOf": [usual_schema(chance, depth + 1), {"type": "null"}]}
        case 4:
            return {"enum": chance.sample(chance.choice([WORDS, [1, 2.5, True, None]]), 2)}
    return dict(chance.choice(LEAVES))


def usual_object(chance, depth=0):
    keys = chance.sample(KEYS, chance.randint(1, 3))
    schema = {
        "type": "object",
        "properties": {key: usual_schema(chance, depth + 1) for key in keys},
        "required": [key for key in keys if chance.random() < 0.7],
    }
    return schema if depth else schema | {"$defs": {"Shared": {"enum": ["x", 3]}}}


def odd_schema(chance):
    schema = usual_object(chance)
    for _ in range(chance.randrange(3)):
        chance.choice([schema, *schema["properties"].values()]).update(chance.choice(RARE))
    # A body cannot hold half of a surrogate pair.
    text = json.dumps(mutate([schema], chance) if chance.random() < 0.6 else [schema])
    found = json.loads(text.replace(r"\ud800", "?"))
    return found[0] if found and isinstance(found, list) and isinstance(found[0], dict) else schema


def written(family, schema, as_call, seed):
    """What random tokens within the masks give, or None if they go on for too long."""
    forced = {"tools": [{"name": "f", "parameters": schema}], "tool_choice": {"name": "f"}}
    fields = (forced if as_call else {"format": schema_format(schema)}) | {"reasoning": False}
    model = speaker(family)
    tokens = model.babble(seed, most=600, **fields)
    note(repr(b"".join(map(model.vocabulary.piece, tokens)).decode(errors="replace")))
    result = model.say(tokens, cut=True, **fields)
    if result.stop_reason == "length":
        return None
    return [arguments for _, arguments in result.calls] if as_call else [json.loads(result.text)]


@cases(0.6)
@given(st.sampled_from(NAMES), CHANCE.map(usual_object), st.integers(0, 99))
def test_what_a_grammar_lets_a_model_write_is_read_as_a_valid_call(family, schema, seed):
    if (values := written(family, schema, True, seed)) is not None:
        (arguments,) = values
        jsonschema_rs.validate(schema, arguments)


@cases(0.6)
@given(st.sampled_from(NAMES), CHANCE.map(odd_schema), st.booleans(), st.integers(0, 99))
def test_any_schema_gives_one_value_or_a_problem_that_blames_it(family, schema, as_call, seed):
    try:
        values = written(family, schema, as_call, seed)
        outcome = values is None or len(values) == 1
    except Problem as problem:
        outcome = problem.code in ("invalid_schema", "invalid_output")
    assert outcome
