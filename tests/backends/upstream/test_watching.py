"""How an upstream's models are listed as it comes, goes and changes."""

import asyncio
import json
import threading
from dataclasses import replace

import pytest

from appliance.backends.upstream import link, openai, watch
from appliance.config import Settings
from appliance.core.catalog import Catalog
from tests.backends.upstream.fake import CHAT, HANG, VANISH, chunk, says
from tests.backends.upstream.kit import (
    WEATHER,
    answer,
    batches_of,
    job,
    model_of,
    refused,
    until,
    upstream,
)
from tests.support.service import free_port

M = "up/m"
MODELS = "/v1/models"


def state(backend):
    return model_of(backend, M).state


def as_ollama(fake, version="0.24.0", **more):
    fake.replies |= {
        "/api/version": {"version": version},
        "/api/tags": {"models": [{"name": "m:latest", "digest": "a" * 64}]},
        "/api/ps": {"models": []},
        "/api/show": {
            "capabilities": ["completion", "vision"],
            "model_info": {"general.architecture": "x", "x.context_length": 9000},
        },
    }
    return upstream(**fake.settings(kind="ollama", **more))


async def test_a_model_has_its_own_id_as_an_alias_while_no_other_has_it(fake, backend):
    catalog = Catalog(Settings(), [backend])
    assert (await catalog.get("M")).id == M
    async with upstream(**fake.settings(name="second", url=f"{fake.url}/v1/")) as second:
        await until(second.models)
        catalog = Catalog(Settings(), [backend, second])
        listed = [(model.id, model.backend, model.aliases) for model in await catalog.models()]
        assert listed == [("second/m", "second", []), (M, "up", [])]


async def test_new_models_appear_and_unusable_names_do_not(fake, backend):
    names = ["/models/a.gguf", "line\nbreak", "", "x" * 999]
    fake.replies[MODELS] = {"data": [{"id": name} for name in names]}
    await until(lambda: not model_of(backend, M))
    assert [model.id for model in backend.models()] == ["up/models/a.gguf"]
    await answer(backend, "up/models/a.gguf")
    assert fake.asked()[0].body["model"] == "/models/a.gguf"


@pytest.mark.parametrize("reply", [(503, {}), (500, {"error": "secret"}), [b"<html>secret"]])
async def test_an_upstream_that_fails_is_unavailable_until_it_recovers(fake, backend, reply):
    good, fake.replies[MODELS] = fake.replies[MODELS], reply
    await until(lambda: state(backend) == "unavailable")
    assert "secret" not in model_of(backend, M).fault + str(backend.status())
    await refused(answer(backend, M), "backend_unavailable")
    fake.replies[MODELS] = good
    await until(lambda: state(backend) == "available")
    assert (await answer(backend, M))[0].output_text == "Hello"


async def test_a_dead_upstream_claims_only_the_names_that_begin_with_its_own():
    async with upstream(name="Up", kind="ollama", url=f"http://127.0.0.1:{free_port()}") as dead:
        catalog = Catalog(Settings(), [dead])
        waiting = await refused(catalog.resolve("up/anything"), "backend_unavailable")
        assert "connection refused" in waiting.detail
        await refused(catalog.resolve("anything"), "model_not_found")


async def test_at_the_start_a_name_waits_for_the_first_survey_and_the_list_does_not(fake):
    answers = threading.Event()
    fake.replies[MODELS] = [answers, b'{"data": [{"id": "m"}]}']
    async with upstream(**fake.settings()) as slow:
        catalog = Catalog(Settings(), [slow])
        resolving = asyncio.create_task(catalog.resolve("m"))
        await until(lambda: fake.requests)
        assert await catalog.models() == []
        assert not resolving.done()
        answers.set()
        assert (await resolving).model.id == M


async def test_a_frozen_upstream_hangs_no_request(fake, backend, monkeypatch):
    fake.replies[CHAT] = [HANG]
    silent = asyncio.create_task(answer(backend, M))
    await until(fake.asked)
    fake.replies[CHAT] = [chunk(content="One"), HANG]
    begun = backend.generate(job(M))
    await anext(begun)
    monkeypatch.setattr(openai, "SURVEY_SECONDS", 0.05)
    monkeypatch.setattr(watch, "SILENCE_SECONDS", 0.1)
    fake.replies[MODELS] = [HANG]
    await refused(silent, "backend_unavailable")
    await refused(anext(begun), "upstream_error")
    assert state(backend) == "unavailable"


@pytest.mark.slow
async def test_a_dead_connection_to_a_live_upstream_hangs_no_request(fake, monkeypatch):
    monkeypatch.setattr(link, "KEEP_ALIVE", dict.fromkeys(link.KEEP_ALIVE, 1))
    fake.replies[CHAT] = [VANISH, HANG]
    async with upstream(**fake.settings()) as backend, asyncio.timeout(30):
        await until(backend.models)
        assert "broke off" in (await refused(answer(backend, M), "backend_unavailable")).detail
        assert state(backend) == "available"


async def test_an_upstream_too_busy_for_a_survey_is_kept_while_it_streams(
    fake, backend, monkeypatch
):
    streams, ends = threading.Event(), threading.Event()
    fake.replies[CHAT] = [streams, chunk(content="One"), ends, *says()]
    answering = asyncio.create_task(answer(backend, M))
    surveys = []

    def too_busy(_):
        surveys.append(state(backend))
        streams.set()
        return [HANG]

    monkeypatch.setattr(openai, "SURVEY_SECONDS", 0.5)
    fake.replies[MODELS] = too_busy
    await until(lambda: len(surveys) == 2)
    ends.set()
    assert surveys == ["available", "available"]
    assert (await answering)[0].output_text == "One"


async def test_a_server_that_does_not_tell_is_taken_at_the_owners_word(fake):
    async with upstream(**fake.settings(capabilities=["vision"], context=999)) as backend:
        (model,) = await until(backend.models)
        can = {name for name, able in model.capabilities if able}
        assert can == {"chat", "completion", "structured_output", "vision"}
        assert model.context_length == 999
        history = [{"type": "tool_result", "call_id": "a", "content": "b"}]
        await refused(answer(backend, M, history), "unsupported")
        await refused(backend.load(M), "unsupported")
        await refused(backend.delete(M), "model_read_only")
    assert {request.path for request in fake.requests} == {MODELS}


async def test_vllm_is_tried_once_and_keeps_each_devices_cache_apart(fake):
    def chat(body):
        return (400, {}) if "tools" in body else [chunk(reasoning="Hm"), *says()]

    card = {"id": "m", "owned_by": "vllm", "max_model_len": 777}
    adapter = {"id": "lora", "owned_by": "vllm", "parent": "m"}
    fake.replies |= {MODELS: {"data": [card, adapter]}, CHAT: chat}
    async with upstream(**fake.settings()) as backend:
        await until(lambda: len(fake.asked(MODELS)) > 3)
        for model in backend.models():
            can = {name for name, able in model.capabilities if able}
            assert (can, model.context_length) == (
                {"chat", "structured_output", "reasoning", "vision"},
                777,
            )
        assert len(fake.asked("/v1/embeddings")) == 2
        for owner in ("one", "two", "one"):
            await batches_of(backend, replace(job(M), owner=owner))
    first, other, again = (request.body["cache_salt"] for request in fake.asked()[-3:])
    assert first == again != other


@pytest.mark.parametrize("fault", [(500, {}), [b'data: {"error": {"message": "No."}}\n\n']])
async def test_a_passing_fault_in_a_probe_hides_no_capability_for_good(fake, monkeypatch, fault):
    monkeypatch.setattr(openai, "RETRY_SECONDS", 0)
    fake.replies |= {MODELS: {"data": [{"id": "m", "owned_by": "vllm"}]}, CHAT: fault}
    async with upstream(**fake.settings()) as backend:
        assert not (await until(backend.models))[0].capabilities.reasoning
        fake.replies[CHAT] = [chunk(reasoning="Hm"), *says()]
        await until(lambda: backend.models()[0].capabilities.reasoning)


async def test_a_server_that_always_fails_a_probe_is_not_asked_at_every_survey(fake):
    fake.replies |= {MODELS: {"data": [{"id": "m", "owned_by": "vllm"}]}, CHAT: (500, {})}
    async with upstream(**fake.settings()):
        await until(lambda: len(fake.asked(MODELS)) > 3)
    assert len(fake.asked("/v1/embeddings")) == 1


def ollama_says(text, reason="stop"):
    lines = [{"message": {"thinking": "Hm."}}, *({"message": {"content": sign}} for sign in text)]
    lines.append({"done": True, "done_reason": reason})
    return ["".join(f"{json.dumps(line)}\n" for line in lines).encode()]


async def test_a_call_is_forced_on_ollama_by_a_schema_and_only_a_whole_one_is_delivered(fake):
    written = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    async with as_ollama(fake) as backend:
        (model,) = await until(backend.models)

        def ask(*reply):
            fake.replies["/api/chat"] = ollama_says(*reply)
            return answer(backend, model.id, tools=[WEATHER], tool_choice="required", stop="Oslo")

        choice, _ = await ask(written)
        thought, call = choice.output
        assert (thought.text, call.name, call.arguments) == ("Hm.", "weather", '{"city":"Oslo"}')
        assert (choice.output_text, choice.stop_reason) == ("", "tool_calls")
        cut, _ = await ask(written[:-3], "length")
        assert ([item.type for item in cut.output], cut.stop_reason) == (["reasoning"], "length")
        for other in ("Hi.", written.replace("weather", "launch"), '{"name": "weather"}'):
            await refused(ask(other), "invalid_output")
    body = fake.asked("/api/chat")[0].body
    assert ("tools" in body, "stop" in body["options"], "format" in body) == (False, False, True)


async def test_ollamas_first_refusal_of_a_long_prompt_gives_the_context(fake):
    def load_and_refuse(_):
        fake.replies["/api/ps"] = {"models": [{"name": "m:latest", "context_length": 4096}]}
        return 400, {"error": "the input length exceeds the context length"}

    fake.replies["/api/chat"] = load_and_refuse
    async with as_ollama(fake) as backend:
        (model,) = await until(backend.models)
        problem = await refused(answer(backend, model.id), "context_length_exceeded")
    assert "4096 tokens" in problem.detail


async def test_an_ollama_that_would_cut_prompts_is_not_used(fake):
    async with as_ollama(fake, "0.12.5") as backend:
        await until(lambda: "Update it" in backend.status()["fault"])
        assert backend.models() == []


async def test_an_ollama_is_not_used_through_the_api_that_cuts_prompts(fake):
    fake.replies[MODELS] = {"data": [{"id": "m:latest", "owned_by": "library"}]}
    async with upstream(**fake.settings()) as backend:
        problem = await refused(
            Catalog(Settings(), [backend]).resolve("up/m:latest"), "backend_unavailable"
        )
        assert 'Set its kind to "ollama"' in problem.detail
        assert backend.models() == []


async def test_ollamas_context_is_unknown_until_it_has_loaded_the_model(fake):
    async with as_ollama(fake) as backend:
        (model,) = await until(backend.models)
        assert (model.context_length, model.trained_context_length) == (None, 9000)
        assert (model.aliases, model.capabilities.vision) == (["m:latest", "m"], True)
        running = {"name": "m:latest", "context_length": 4096, "size": 5, "size_vram": 3}
        fake.replies["/api/ps"] = {"models": [running]}
        await until(lambda: backend.models()[0].state == "loaded")
        assert backend.models()[0].placement.gpu_memory == 3
        fake.replies["/api/ps"] = {"models": None}
        await until(lambda: backend.models()[0].state == "available")
        assert backend.models()[0].context_length == 4096
    assert len(fake.asked("/api/show")) == 1


async def test_a_configured_context_goes_with_every_request_to_ollama(fake):
    fake.replies |= {"/api/chat": {"done": True, "done_reason": "stop"}, "/api/generate": {}}
    async with as_ollama(fake, context=32768) as backend:
        (model,) = await until(backend.models)
        assert model.context_length == 9000
        await answer(backend, model.id, keep_alive=60)
        await backend.load(model.id, -1)
    chat, load = fake.asked("/api/chat")[0].body, fake.asked("/api/generate")[0].body
    assert (chat["options"], chat["keep_alive"]) == ({"seed": 7, "num_ctx": 32768}, 60)
    assert (load["options"], load["keep_alive"]) == ({"num_ctx": 32768}, -1)


async def test_ollamas_cloud_models_are_left_out_and_a_damaged_one_harms_no_other(fake):
    started = as_ollama(fake)
    stored = [{"name": name, "digest": name} for name in ("good", "damaged")]
    fake.replies["/api/tags"] = {"models": [*stored, {"name": "far", "remote_host": "cloud"}]}
    fake.replies["/api/show"] = lambda body: (200 if body["model"] == "good" else 500, {})
    async with started as backend:
        states = {model.id: model.state for model in await until(backend.models)}
    assert states == {"up/good": "available", "up/damaged": "faulty"}
