"""An upstream's bytes are untrusted: whatever they are, the result is output or a `Problem`."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from appliance.backends.upstream import faults
from appliance.backends.upstream.answer import Answer
from appliance.backends.upstream.lines import Lines
from appliance.backends.upstream.runtime import listed
from appliance.backends.upstream.vectors import packed
from appliance.dialects.ollama.outgoing import answer as ollama
from appliance.dialects.ollama.outgoing import models as ollama_models
from appliance.dialects.openai.outgoing import answer as openai
from appliance.dialects.openai.outgoing import models as openai_models
from appliance.protocol.base import now
from appliance.protocol.errors import Problem
from appliance.protocol.events import EVENT
from tests.backends.upstream.fake import chunk
from tests.backends.upstream.kit import WEATHER, request
from tests.fuzz.damage import CHANCE, damage, mutate, variants

TOKEN = {"token": "a", "logprob": -1, "bytes": [97]}
LOGPROBS = [TOKEN | {"top_logprobs": [TOKEN]}]
CALL = {"index": 0, "id": "a", "function": {"name": "f", "arguments": "{}"}}
OLD_LOGPROBS = {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"a": -1}]}
DELTA = {"content": "a", "reasoning": "b", "tool_calls": [CALL]}
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 1}}
ENTRY = {"name": "m", "digest": "a" * 64, "size": 2, "size_vram": 1, "context_length": 9}
TIMES = {"modified_at": "2027-01-01T00:00:00.123456789Z", "expires_at": "2319-01-01T00:00:00+01:00"}
INFO = {"general.architecture": "a", "a.context_length": 9, "general.parameter_count": 1}


def answered(read):
    def run(data):
        answer = Answer(request(logprobs=1))
        if piece := read(data):
            answer.add(piece)
        for event in answer.finish().events:
            EVENT.validate_json(event.model_dump_json())

    return run


def as_model(facts):
    listed("up", "m", [], now(), **facts).model_dump_json()


def ollama_entries(data):
    for entry in ollama_models.read_entries(data):
        as_model(ollama_models.stored_facts(entry) | ollama_models.running_facts(entry))


def error(data):
    assert "sesame" not in faults.refusal("up", 200, data, "sesame").details().model_dump_json()


chat_line = answered(lambda data: openai.read_line(b"data: " + data))
GOOD = [
    (
        chat_line,
        {
            "choices": [
                {"delta": DELTA, "logprobs": {"content": LOGPROBS}, "finish_reason": "stop"}
            ],
            "usage": USAGE,
        },
    ),
    (chat_line, {"choices": [{"text": "a", "logprobs": OLD_LOGPROBS, "finish_reason": "length"}]}),
    (
        answered(ollama.read_line),
        {
            "message": {
                "content": "a",
                "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}],
            },
            "logprobs": LOGPROBS,
            "done": True,
            "done_reason": "stop",
            "eval_count": 1,
        },
    ),
    (lambda data: packed(ollama.read_embeddings(data)[0], 2, 1), {"embeddings": [[1, 2], [3, 4]]}),
    (
        lambda data: packed(openai.read_embeddings(data)[0], 2, None),
        {"data": [{"index": 1, "embedding": "AACAPw=="}, {"index": 0, "embedding": [2]}]},
    ),
    (ollama_entries, {"models": [ENTRY | TIMES | {"details": {"quantization_level": "F16"}}]}),
    (
        lambda data: as_model(ollama_models.read_shown(data)),
        {"capabilities": ["tools"], "model_info": INFO, "parameters": "num_ctx  8"},
    ),
    (ollama_models.read_version, {"version": "0.24.0-rc1"}),
    (
        lambda data: [
            as_model(openai_models.file_facts(e)) for e in openai_models.read_entries(data)
        ],
        {"data": [{"id": "m", "meta": {"size": 1, "n_params": 1, "ftype": "F16"}}]},
    ),
    (
        lambda data: openai_models.read_props(data).abilities,
        {"chat_template": "<think>", "modalities": {"vision": True}, "chat_template_caps": {}},
    ),
    (error, {"error": {"message": "no sesame", "code": 400}}),
]
STREAMS = [
    (openai.read_line, b"data: ", [{"choices": [{"delta": {"content": "{}"}}]}, GOOD[0][1]]),
    (ollama.read_line, b"", [{"message": {"content": "{}", "thinking": "a"}}, GOOD[2][1]]),
]
DEMANDS = [
    {"logprobs": 1},
    {"format": {"type": "json"}},
    {"tools": [WEATHER], "tool_choice": "required"},
]


@pytest.mark.parametrize(("read", "good"), GOOD)
def test_an_odd_value_in_any_place_is_read_or_is_a_problem(read, good):
    read(json.dumps(good).encode())
    deep = json.dumps(good | {"error": "X"}).replace('"X"', "[" * 50_000 + "]" * 50_000)
    for text in (*map(json.dumps, variants(good)), deep):
        with suppress(Problem):
            read(text.encode())


@given(CHANCE)
def test_damaged_bytes_and_values_are_read_or_are_a_problem(chance):
    for read, good in GOOD:
        spoilt = (
            damage(json.dumps(good).encode(), chance),
            json.dumps(mutate(good, chance)).encode(),
        )
        for data in spoilt:
            note(data)
            with suppress(Problem):
                read(data)


@given(CHANCE, st.sampled_from(STREAMS), st.sampled_from(DEMANDS))
def test_a_damaged_stream_gives_whole_events_or_a_problem(chance, stream, fields):
    read, prefix, good = stream
    sent = chance.choices(good, k=3) + good
    sent = [mutate(line, chance) if chance.random() < 0.2 else line for line in sent]
    data = b"".join(prefix + json.dumps(line).encode() + b"\r\n" for line in sent)
    data = damage(data, chance) if chance.random() < 0.3 else data
    note(data)
    answer, events = Answer(request(**fields)), []
    with suppress(Problem):
        for piece in filter(None, map(read, Lines().decode(data))):
            answer.add(piece)
            events += answer.take().events
        events += answer.finish().events
    calls = [event.call for event in events if event.type == "response.tool_call"]
    assert len({call.id for call in calls}) == len(calls)
    assert all(isinstance(json.loads(call.arguments), dict) for call in calls)
    assert all(EVENT.validate_json(event.model_dump_json()) == event for event in events)


@pytest.mark.parametrize("line", [b"", b": ping", b"event: ping", b"data:", b"data: \r"])
def test_a_line_that_only_keeps_the_stream_alive_is_passed_over(line):
    assert openai.read_line(line) is None


@given(st.lists(st.text(st.sampled_from("a\n\r\u2028\x85😀"), min_size=1)), st.integers(1, 90))
def test_text_is_the_same_however_the_stream_is_cut(words, size):
    stream = b": ping\r\n\r\n".join(chunk(content=word) for word in words)
    lines = Lines()
    cut = [ln for at in range(0, len(stream), size) for ln in lines.decode(stream[at : at + size])]
    pieces = filter(None, map(openai.read_line, [*cut, lines.flush()]))
    assert [piece.text for piece in pieces] == words


@pytest.mark.parametrize("parts", [[b"x" * 11], [b"x" * 6] * 2, [b"x" * 6, b"x" * 5 + b"\n"]])
def test_a_line_past_the_limit_is_refused_without_waiting_for_its_end(parts):
    lines = Lines(limit=10)
    assert lines.decode(b"x" * 10 + b"\n") == [b"x" * 10]
    with pytest.raises(Problem, match="more than 10 bytes"):
        list(map(lines.decode, parts))


@pytest.mark.parametrize("vectors", [[[1.0]], [[1.0], [1.0, 2.0]], [[0.0], [1.0]], [[], []]])
def test_vectors_that_are_missing_uneven_or_empty_are_never_passed_on(vectors):
    with pytest.raises(Problem) as raised:
        packed(vectors, 2, None)
    assert raised.value.code == "upstream_error"
