"""What becomes of an upstream's stream, whole or broken."""

import threading
from contextlib import aclosing

import pytest

from appliance.backends.upstream import link
from appliance.backends.upstream.backend import DROPS_TO_FAIL
from appliance.dialects.results import floats_of
from appliance.protocol.requests import EmbeddingRequest
from tests.backends.upstream.fake import CHAT, DONE, DROP, HANG, chunk, says
from tests.backends.upstream.kit import WEATHER, answer, batches_of, job, refused, until

M = "up/m"


def call(index, arguments, name=None, call_id=None):
    function = {"name": name, "arguments": arguments}
    return chunk(tool_calls=[{"index": index, "id": call_id, "function": function}])


TWO_CALLS = [call(0, '{"a"', "f", "same"), call(1, "", "g", "same"), call(0, ": 1}")]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_reasoning_text_and_interleaved_calls_arrive_whole(fake, backend, field):
    opening = [chunk(**{field: "Hm"}), chunk(content="So")]
    fake.replies[CHAT] = [*opening, *TWO_CALLS, chunk("tool_calls"), DONE]
    choice, _ = await answer(backend, M, tools=[WEATHER])
    reasoning, message, first, second = choice.output
    assert (reasoning.text, message.content, choice.stop_reason) == ("Hm", "So", "tool_calls")
    assert (first.name, first.arguments, second.name, second.arguments) == (
        "f",
        '{"a": 1}',
        "g",
        "{}",
    )
    assert first.id == "same" != second.id
    choice, _ = await answer(backend, M, tools=[WEATHER], parallel_tool_calls=False)
    assert choice.output == [reasoning, message, first]


async def test_a_call_that_the_limit_cut_short_is_not_delivered(fake, backend):
    fake.replies[CHAT] = [call(0, "{}", "f"), call(1, '{"a', "g"), chunk("length"), DONE]
    choice, _ = await answer(backend, M, tools=[WEATHER])
    assert ([item.name for item in choice.output], choice.stop_reason) == (["f"], "length")


@pytest.mark.parametrize(
    ("steps", "fields"),
    [
        ([call(0, "[1]", "f"), chunk("tool_calls")], {"tools": [WEATHER]}),
        (says("No."), {"tools": [WEATHER], "tool_choice": "required"}),
        (says("No."), {"format": {"type": "json"}}),
    ],
)
async def test_an_answer_that_ignores_a_demand_is_not_called_complete(fake, backend, steps, fields):
    fake.replies[CHAT] = steps
    await refused(answer(backend, M, **fields), "invalid_output")


@pytest.mark.parametrize(
    "ending",
    [[DROP], [], [DONE], [b"data: {broken\n\n"], [chunk("abort")], [b'data: {"error": "oom"}\n\n']],
)
async def test_an_answer_lost_in_the_middle_fails_for_good_after_what_it_had(fake, backend, ending):
    fake.replies[CHAT] = [chunk(content="One "), chunk(content="two"), *ending]
    seen = []

    async def read():
        async for batch in backend.generate(job(M)):
            seen.extend(event.delta for event in batch.events)

    await refused(read(), "upstream_error")
    assert "".join(seen) == "One two"


@pytest.mark.parametrize("loss", [[chunk(role="assistant"), DROP], (502, {}), (504, {})])
async def test_a_loss_before_any_output_can_be_retried_but_not_for_ever(fake, backend, loss):
    fake.replies[CHAT] = loss
    work = job(M)
    for _ in range(DROPS_TO_FAIL - 1):
        await refused(batches_of(backend, work), "backend_unavailable")
    await refused(batches_of(backend, work), "upstream_error")
    await refused(answer(backend, M), "backend_unavailable")


@pytest.mark.parametrize(
    ("reply", "code", "words"),
    [
        ((400, {"error": {"message": "bad\x1b[0m field"}}), "invalid_request", "bad [0m field"),
        ((401, {"error": "wrong key"}), "upstream_error", "key_file"),
        ((404, {"error": "model 'm' not found"}), "model_not_found", "not found"),
        ((307, {}), "upstream_error", "redirects"),
        ((429, {}), "backend_unavailable", "busy"),
        ((500, [b"<html>"]), "upstream_error", "HTTP 500"),
        ((500, {"error": "invalid JSON schema in format"}), "invalid_schema", "schema"),
        ([b'data: {"error": {"message": "no", "code": 400}}\n\n'], "invalid_request", "no"),
    ],
)
async def test_a_refusal_comes_before_the_first_batch(fake, backend, reply, code, words):
    fake.replies[CHAT] = reply
    assert words in (await refused(anext(backend.generate(job(M))), code)).detail
    assert (len(fake.asked()), fake.asked("/moved")) == (1, [])


async def test_closing_the_generator_closes_the_connection(fake, backend):
    fake.replies[CHAT] = [chunk(content="One"), HANG]
    async with aclosing(backend.generate(job(M))) as batches:
        await anext(batches)
        assert (fake.asked()[0].left, backend.status()["running"]) == (False, 1)
    await until(lambda: fake.asked()[0].left)
    assert backend.status()["running"] == 0


async def test_a_slow_consumer_gets_a_larger_batch_and_holds_nothing_up(fake, backend):
    go_on, word = threading.Event(), "x" * 2**16
    fake.replies[CHAT] = [chunk(content="One"), go_on, *says(*[word] * 300)]
    async with aclosing(backend.generate(job(M))) as batches:
        await anext(batches)
        go_on.set()
        # Twenty megabytes are more than the sockets hold.
        await until(lambda: fake.asked()[0].left)
        rest = [batch async for batch in batches]
    assert len(rest) < 10
    assert sum(len(event.delta) for batch in rest for event in batch.events) == 300 * len(word)


async def test_an_answer_ends_at_its_last_line_though_the_connection_stays_open(fake, backend):
    fake.replies[CHAT] = [*says("Hello"), HANG]
    assert (await answer(backend, M))[0].output_text == "Hello"


async def test_a_used_connection_that_turns_out_closed_costs_no_request(fake, backend):
    path = "/v1/embeddings"

    def once_each(_):
        *earlier, this = (request.peer for request in fake.asked(path))
        return [DROP] if this in earlier else {"data": [{"index": 0, "embedding": [1]}]}

    fake.replies[path] = once_each
    for _ in range(4):
        assert (await backend.embed(EmbeddingRequest(model=M, input=["a"]), "dev")).vectors
    assert len(fake.asked(path)) > 4


async def test_text_that_is_held_back_for_merging_arrives_though_nothing_follows(fake, backend):
    go_on = threading.Event()
    fake.replies[CHAT] = [chunk(content="One"), go_on, chunk(content="Two"), HANG]
    async with aclosing(backend.generate(job(M))) as batches:
        await anext(batches)
        go_on.set()
        assert [event.delta for event in (await anext(batches)).events] == ["Two"]


async def test_a_body_past_the_limit_is_refused(fake, backend, monkeypatch):
    monkeypatch.setattr(link, "MAX_BODY", 2**20)
    fake.replies["/v1/embeddings"] = [b" " * 2**21, HANG]
    embedding = backend.embed(EmbeddingRequest(model=M, input=["a"]), "dev")
    assert "more than 1 MiB" in (await refused(embedding, "upstream_error")).detail


async def test_many_texts_are_embedded_in_parts_and_stay_in_order(fake, backend):
    def embed(body):
        data = [{"index": i, "embedding": [int(t), 1]} for i, t in enumerate(body["input"])]
        return {"data": data[::-1], "usage": {"prompt_tokens": len(data)}}

    fake.replies["/v1/embeddings"] = embed
    texts = list(map(str, range(600)))
    result = await backend.embed(EmbeddingRequest(model=M, input=texts), "dev")
    assert [str(round(x / y)) for x, y in map(floats_of, result.vectors)] == texts
    assert (result.input_tokens, len(fake.asked("/v1/embeddings"))) == (600, 3)
    too_many = EmbeddingRequest(model=M, input=["1"], dimensions=3)
    assert (await refused(backend.embed(too_many, "dev"), "invalid_request")).param == "dimensions"
