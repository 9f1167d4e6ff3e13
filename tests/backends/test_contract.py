"""The backend contract, held by the local engine, a real Ollama and a real llama-server.

LMSP_TEST_VLLM adds a vLLM: it is the URL of one that serves SmolLM2-135M-Instruct with
`--served-model-name chat --max-model-len 512`. LMSP_TEST_VLLM_EMBEDDER is the URL of a second,
with all-MiniLM-L6-v2 as `embedder`.
"""

import asyncio
import json
import math
import os
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import pytest_asyncio

from appliance.backends.llama import LlamaBackend
from appliance.config import Settings
from appliance.dialects.results import floats_of
from appliance.protocol.requests import EmbeddingRequest
from tests.backends.upstream import kit, peers
from tests.backends.upstream.kit import WEATHER, model_of, refused, until
from tests.support import models
from tests.support.llama_source import llama_cpp_source

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

STORY = "Tell a long story about a lighthouse."
TOO_LONG = "word " * 2 * peers.CONTEXT
VLLM, VLLM_EMBEDDER = os.environ.get("LMSP_TEST_VLLM"), os.environ.get("LMSP_TEST_VLLM_EMBEDDER")
RUNTIMES = ["local", "ollama", "llama-server"]
# What each is known not to do. It must refuse these by name, and do all the rest.
CANNOT = {
    "local": set(),
    "ollama": {"logit_bias", "prefill", "resume"},
    "llama-server": {"unload", "truncate", "resume"},
    "vllm": {"unload", "resume"},
}


async def local(stack, folder):
    (folder / "models").mkdir()
    (folder / "models" / "chat.gguf").symlink_to(models.starter())
    (folder / "models" / "embedder.gguf").symlink_to(models.embedder())
    settings = Settings(
        state_dir=folder,
        models_dir=folder / "models",
        engine={"threads": 1, "disk_cache": 0},
        models={"chat": {"context": peers.CONTEXT}},
    )
    backend = await stack.enter_async_context(kit.running(LlamaBackend(settings, vault=None)))
    return {"chat": (backend, "chat"), "embedder": (backend, "embedder")}


async def ollama(stack, folder):
    peer = stack.enter_context(peers.Ollama(folder))
    peer.create("chat", models.starter())
    peer.create("embedder", models.embedder())
    backend = await stack.enter_async_context(kit.upstream(**peer.settings("up")))
    return {role: (backend, f"up/{role}:latest") for role in ("chat", "embedder")}


async def llama_server(stack, folder):
    # SmolLM2's own template knows no tools. This one has the same turns, and does.
    template = llama_cpp_source() / "models" / "templates" / "Qwen-Qwen2.5-7B-Instruct.jinja"
    flags = {
        "chat": ["-m", models.starter(), "--chat-template-file", template],
        "embedder": ["-m", models.embedder(), "--embeddings"],
    }
    started = {r: stack.enter_context(peers.LlamaServer(folder, "-a", r, *flags[r])) for r in flags}
    return await one_each(stack, {role: peer.url for role, peer in started.items()})


async def vllm(stack, _):
    return await one_each(stack, {"chat": VLLM, "embedder": VLLM_EMBEDDER})


async def one_each(stack, urls):
    upstreams = {r: kit.upstream(name="up", kind="openai", url=u) for r, u in urls.items() if u}
    return {r: (await stack.enter_async_context(u), f"up/{r}") for r, u in upstreams.items()}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def subject(request, tmp_path_factory):
    start = {"local": local, "ollama": ollama, "llama-server": llama_server, "vllm": vllm}
    async with AsyncExitStack() as stack:
        roles = await start[request.param](stack, tmp_path_factory.mktemp("contract"))
        for backend, model in roles.values():
            await backend.refresh()
            await until(lambda backend=backend, model=model: model_of(backend, model))
        backend, model = roles["chat"]

        async def ask(text=STORY, **fields):
            fields = {"temperature": 0, "repeat_penalty": 1, "max_output_tokens": 8} | fields
            return await kit.answer(backend, model, text, **fields)

        async def embed(texts, **fields):
            embedding, name = roles["embedder"]
            return await embedding.embed(EmbeddingRequest(model=name, input=texts, **fields), "d")

        cannot = CANNOT[request.param]
        yield SimpleNamespace(
            backend=backend, model=model, roles=roles, ask=ask, embed=embed, cannot=cannot
        )


def pytest_generate_tests(metafunc):
    has_vllm = VLLM and (VLLM_EMBEDDER or "embed" not in metafunc.function.__name__)
    names = [*RUNTIMES, *(["vllm"] if has_vllm else [])]
    metafunc.parametrize("subject", names, indirect=True, scope="module")


async def unless_refused(subject, param, awaitable):
    if param not in subject.cannot:
        return await awaitable
    assert (await refused(awaitable, "unsupported")).param == param
    return None


async def test_a_loaded_model_is_listed_with_its_capabilities_and_its_context(subject):
    await subject.backend.load(subject.model)
    model = model_of(subject.backend, subject.model)
    assert (model.state, model.context_length) == ("loaded", peers.CONTEXT)
    can = model.capabilities
    assert (can.chat, can.completion, can.structured_output) == (True, True, True)
    assert (can.vision, can.infill, can.embeddings, can.reasoning) == (False,) * 4
    assert subject.backend.explain_missing("no-such-model") is None
    assert json.dumps(subject.backend.status())


async def test_batches_carry_records_and_only_the_last_a_finish(subject):
    work = kit.job(subject.model, STORY, temperature=0, max_output_tokens=8)
    *others, last = batches = await kit.batches_of(subject.backend, work)
    assert others
    assert not any(batch.finish for batch in others)
    assert all(batch.record for batch in batches if batch.events)
    assert (last.finish.stop_reason, last.finish.usage.output_tokens) == ("length", 8)
    assert 10 < last.finish.usage.input_tokens < 60


async def test_the_model_sees_instructions_and_earlier_turns(subject):
    history = [
        {"role": "system", "content": "You are a helpful AI assistant."},
        {"role": "user", "content": "My name is Zelda."},
        {"role": "assistant", "content": "Hello, Zelda."},
        {"role": "user", "content": [{"type": "text", "text": "What is my name?"}]},
    ]
    choice, plain = await subject.ask(history, max_output_tokens=12)
    assert "Zelda" in choice.output_text
    _, instructed = await subject.ask(history, instructions="Be kind. " * 20, max_output_tokens=1)
    assert instructed.input_tokens > plain.input_tokens + 30


async def test_a_seed_decides_the_answer(subject):
    # The first only fills the cache: a prompt that is read anew gives slightly other logits.
    answers = [await subject.ask(temperature=1, seed=seed) for seed in (0, 1, 2**63, 1)]
    _, first, other, again = (choice.output_text for choice, _ in answers)
    assert first == again != other


async def test_a_raw_prompt_is_continued_up_to_a_stop_string(subject):
    choice, usage = await subject.ask("a, b, c, d, e,", raw=True, stop=" h", max_output_tokens=99)
    assert (choice.output_text, choice.stop_reason) == (" f, g,", "stop")
    assert usage.input_tokens == 10


async def test_an_output_limit_beyond_the_context_is_no_error(subject):
    choice, _ = await subject.ask("a, b, c, d, e,", raw=True, stop=" h", max_output_tokens=10**6)
    assert choice.output_text == " f, g,"


async def test_a_schema_binds_the_answer(subject):
    schema = {"type": "json_schema", "schema": WEATHER["parameters"]}
    choice, _ = await subject.ask("Name a city, in JSON.", format=schema, max_output_tokens=60)
    assert json.loads(choice.output_text) in ({"city": "Oslo"}, {"city": "Lima"})


@pytest.mark.parametrize("others", [0, 2])
@pytest.mark.parametrize("raw", [False, True])
async def test_log_probabilities_spell_the_answer(subject, raw, others):
    choice, _ = await subject.ask("Once upon a", raw=raw, logprobs=others, max_output_tokens=3)
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs).decode() == choice.output_text
    assert [len(entry.top_logprobs) for entry in choice.logprobs] == [others] * 3
    assert all(-20 < entry.logprob <= 0 for entry in choice.logprobs)


async def test_reasoning_is_ignored_by_a_model_that_cannot(subject):
    choice, _ = await subject.ask(reasoning="high", max_output_tokens=2)
    assert choice.output_text


async def test_a_named_tool_is_called_whole(subject):
    # llama-server lets text come before a forced call, and so small a model needs an example.
    example = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    question = {"role": "user", "content": "Call it."}
    history = [*[question, {"role": "assistant", "content": example}] * 2, question]
    fields = {"tools": [{"name": "other"}, WEATHER], "tool_choice": {"name": "weather"}}
    choice, _ = await subject.ask(history, **fields, max_output_tokens=60)
    (call,) = (item for item in choice.output if item.type == "tool_call")
    assert (call.name, choice.stop_reason) == ("weather", "tool_calls")
    assert json.loads(call.arguments)["city"] in ("Oslo", "Lima")


async def test_a_bias_decides_the_token(subject):
    asking = subject.ask(logit_bias={"665": 100}, max_output_tokens=2)
    if result := await unless_refused(subject, "logit_bias", asking):
        assert result[0].output_text.strip() == "there there"


async def test_a_prefilled_answer_is_continued(subject):
    begun = [
        {"role": "user", "content": "Say the alphabet."},
        {"role": "assistant", "content": "a, b, c, d, e,"},
    ]
    asking = subject.ask(begun, prefill=True, max_output_tokens=2)
    if result := await unless_refused(subject, "prefill", asking):
        assert result[0].output_text.strip() == "f,"


@pytest.mark.parametrize("raw", [False, True])
async def test_a_prompt_past_the_context_is_refused_before_the_first_batch(subject, raw):
    async with aclosing(subject.backend.generate(kit.job(subject.model, TOO_LONG, raw=raw))) as run:
        problem = await refused(anext(run), "context_length_exceeded")
    assert str(peers.CONTEXT) in problem.detail


async def test_old_turns_are_dropped_only_when_asked(subject):
    history = [
        {"role": "user", "content": TOO_LONG},
        {"role": "assistant", "content": "I see."},
        {"role": "user", "content": STORY},
    ]
    problem = await refused(subject.ask(history), "context_length_exceeded")
    assert "truncation" in problem.detail
    (cut, usage), (alone, expected) = (
        await subject.ask(history, truncation="auto"),
        await subject.ask(),
    )
    assert (cut.output_text, usage.input_tokens) == (alone.output_text, expected.input_tokens)
    await refused(subject.ask(TOO_LONG, truncation="auto"), "context_length_exceeded")


async def test_a_full_context_ends_the_answer(subject):
    choice, usage = await subject.ask("a b c d " * 125, raw=True, max_output_tokens=60)
    assert choice.stop_reason == "length"
    assert usage.input_tokens > 500
    assert usage.input_tokens + usage.output_tokens <= peers.CONTEXT + 1


async def test_requests_at_once_are_not_mixed(subject):
    starts = {"a, b, c, d, e,": " f,", "Monday, Tuesday,": " Wednesday,", "1, 2, 3,": " 4"}
    asked = (subject.ask(start, raw=True, max_output_tokens=2) for start in starts)
    assert [c.output_text for c, _ in await asyncio.gather(*asked)] == list(starts.values())


async def test_a_closed_generator_leaves_the_backend_working(subject):
    work = kit.job(subject.model, "a b c d " * 4, raw=True, temperature=0)
    async with aclosing(subject.backend.generate(work)) as batches:
        while not (await anext(batches)).events:
            pass
    assert (await subject.ask())[0].output_text


async def test_a_resumed_job_carries_on_exactly_or_says_that_it_cannot(subject):
    work = kit.job(subject.model, STORY, temperature=0, max_output_tokens=8)
    batches = [batch for batch in await kit.batches_of(subject.backend, work) if batch.events]
    resumed = kit.batches_of(subject.backend, replace(work, resume=[batches[0].record]))
    if "resume" in subject.cannot:
        await refused(resumed, "not_resumable")
        return
    rest = "".join(event.delta for batch in await resumed for event in batch.events)
    assert rest == "".join(event.delta for batch in batches[1:] for event in batch.events)


async def test_an_unloaded_model_comes_back_on_demand(subject):
    if "unload" in subject.cannot:
        assert (
            "unload" in (await refused(subject.backend.unload(subject.model), "unsupported")).detail
        )
        return
    await subject.backend.load(subject.model)
    running = asyncio.create_task(subject.ask())
    await asyncio.sleep(0.01)
    await subject.backend.unload(subject.model)
    assert (await running)[0].stop_reason == "length"
    assert model_of(subject.backend, subject.model).state == "available"
    assert (await subject.ask())[0].output_text


async def test_embeddings_are_unit_vectors_in_the_order_of_the_texts(subject):
    can = model_of(*subject.roles["embedder"]).capabilities
    assert (can.embeddings, can.chat, can.completion) == (True, False, False)
    result = await subject.embed(["A cat sleeps.", "Tax law changed.", "A kitten is sleeping."])
    cat, tax, kitten = map(floats_of, result.vectors)
    assert (len(cat), result.input_tokens) == (384, 19)
    assert math.hypot(*cat) == pytest.approx(1, abs=1e-5)
    assert math.dist(cat, kitten) < 0.9 < math.dist(cat, tax)
    (short,) = (await subject.embed(["A cat sleeps."], dimensions=8)).vectors
    assert floats_of(short) == pytest.approx([x / math.hypot(*cat[:8]) for x in cat[:8]], abs=0.01)


async def test_a_text_too_long_to_embed_is_cut_only_when_asked(subject):
    await refused(subject.embed([TOO_LONG]), "context_length_exceeded")
    if result := await unless_refused(
        subject, "truncate", subject.embed([TOO_LONG], truncate=True)
    ):
        assert 250 < result.input_tokens <= 512
