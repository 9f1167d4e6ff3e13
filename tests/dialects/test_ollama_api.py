"""The Ollama API, through the SDK."""

import json
import re

import ollama
import pytest

from appliance.dialects.ollama.models import tag_list
from appliance.protocol.base import now
from appliance.protocol.models import Model
from tests.support.scripted import MODEL, script
from tests.support.sdks import ollama_client, says
from tests.support.service import Service

SHOW = script({"show": "request"})
TWO_CALLS = script(
    {"reasoning": "Both."},
    {"call": "weather", "arguments": {"city": "Oslo"}},
    {"call": "weather", "arguments": {"city": "Köln"}},
)


def weather(city: str):
    """The weather in a city."""


@pytest.fixture(scope="module")
def admin_sdk(scripted):
    with ollama_client(scripted, scripted.token(admin=True)) as client:
        yield client


def running(client):
    return {model.model: model for model in client.ps().models}


def test_the_root_and_the_version_need_no_token(scripted):
    anyone = scripted.http()
    assert (anyone.head("/").status_code, anyone.get("/").status_code) == (200, 200)
    version = anyone.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)
    interfaces = anyone.get("/.well-known/lmsp.json").json()["interfaces"]
    assert [found["version"] for found in interfaces if found["kind"] == "ollama"] == [version]


def test_tags_list_the_catalog_with_what_clients_read(scripted, ollama_sdk):
    device = scripted.device()
    ids = [model["id"] for model in device.get("/lmsp/v1/models").json()["data"]]
    assert [model["name"] for model in device.get("/api/tags").json()["models"]] == ids
    models = ollama_sdk.list().models
    assert [model.model for model in models] == ids
    for model in models:
        assert re.fullmatch("[0-9a-f]{64}", model.digest)
        assert (model.size, model.modified_at.year) == (1000, 2027)


def test_tags_hold_the_names_that_a_client_looks_for_and_no_other_spelling_of_the_id():
    hub = "maker/llama-3.2-3b-gguf:q4_k_m"
    spellings = ["llama-3.2-3b-gguf", "llama-3.2-3b:q4_k_m", "llama-3.2-3b", hub]
    model = Model(
        id="llama-3.2-3b-gguf:q4_k_m",
        aliases=["default", "llama3.2:3b", "llama-3.2-3b:small", f"hf.co/{hub}", *spellings],
        backend="local",
        size=1,
        modified_at=now(),
    )
    listed = tag_list([model])["models"]
    names = [model.id, "default:latest", "llama3.2:3b", "llama-3.2-3b:small", f"hf.co/{hub}"]
    assert [entry["name"] for entry in listed] == [entry["model"] for entry in listed] == names
    assert len({entry["digest"] for entry in listed}) == 1


def test_show_gives_editors_the_capabilities_and_the_context(ollama_sdk):
    shown = ollama_sdk.show(MODEL)
    assert set(shown.capabilities) == {"completion", "tools", "insert", "vision", "thinking"}
    info = shown.modelinfo
    assert info[f"{info['general.architecture']}.context_length"] == 131072
    assert info["general.basename"] == MODEL
    assert ollama_sdk.show("embedder").capabilities == ["embedding"]


@pytest.mark.parametrize("body", [{"name": "plain"}, {"name": "", "model": "Plain:latest"}])
def test_show_takes_name_or_model(scripted, body):
    assert scripted.device().post("/api/show", json=body).json()["capabilities"] == ["completion"]


def test_a_chat_streams_lines_unless_told_not_to(scripted):
    # As `curl -d` sends it.
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    body = json.dumps({"model": MODEL, "messages": says(script("a", "b", pause=0.02))})
    reply = scripted.device().post("/api/chat", content=body, headers=form)
    assert reply.headers["Content-Type"] == "application/x-ndjson"
    lines = [json.loads(line) for line in reply.text.splitlines()]
    assert [(x["message"]["content"], x["done"]) for x in lines] == [
        ("a", False),
        ("b", False),
        ("", True),
    ]
    last = lines[-1]
    assert (last["done_reason"], last["prompt_eval_count"], last["eval_count"]) == ("stop", 10, 2)
    assert last["total_duration"] >= last["eval_duration"] > 0
    assert last["total_duration"] > 30_000_000


def test_calls_have_objects_for_arguments_whole_and_streamed(ollama_sdk):
    request = {"model": MODEL, "messages": says(TWO_CALLS), "tools": [weather]}
    for parts in ([ollama_sdk.chat(**request)], list(ollama_sdk.chat(**request, stream=True))):
        calls = [call for part in parts for call in part.message.tool_calls or ()]
        assert [call.function.arguments for call in calls] == [{"city": "Oslo"}, {"city": "Köln"}]
        assert (parts[0].message.thinking, parts[-1].done_reason) == ("Both.", "stop")


def test_results_without_id_or_name_match_by_order(ollama_sdk):
    calls = ollama_sdk.chat(MODEL, says(TWO_CALLS)).message
    results = [{"role": "tool", "content": text} for text in ("Snow", "Rain")]
    seen = json.loads(ollama_sdk.chat(MODEL, [*says(SHOW), calls, *results]).message.content)
    cities = {item["id"]: json.loads(item["arguments"])["city"] for item in seen["input"][2:4]}
    answers = {cities[item["call_id"]]: item["content"] for item in seen["input"][4:]}
    assert answers == {"Oslo": "Snow", "Köln": "Rain"}


def test_generate_passes_on_a_suffix_and_a_raw_prompt(ollama_sdk):
    assert json.loads(ollama_sdk.generate(MODEL, SHOW, suffix="}").response)["suffix"] == "}"
    assert json.loads(ollama_sdk.generate(MODEL, SHOW, raw=True).response)["raw"] is True
    with pytest.raises(ollama.ResponseError, match="suffix"):
        ollama_sdk.generate("plain", "a", suffix="}")


def test_generate_keeps_thinking_apart_and_tells_of_the_limit(ollama_sdk):
    steps = script({"reasoning": "Hm."}, "a", "b")
    answer = ollama_sdk.generate(MODEL, steps, options={"num_predict": 2})
    assert (answer.thinking, answer.response, answer.done_reason) == ("Hm.", "a", "length")


@pytest.mark.parametrize("call", ["chat", "generate"])
def test_an_empty_request_loads_and_with_keep_alive_0_unloads(ollama_sdk, call):
    send = getattr(ollama_sdk, call)
    assert [part.done_reason for part in send("plain", keep_alive="-1.0s", stream=True)] == ["load"]
    loaded = running(ollama_sdk)["plain"]
    assert (loaded.size, loaded.size_vram, loaded.context_length) == (2000, 0, 131072)
    assert loaded.expires_at.year > 2100
    assert send("plain", keep_alive=0).done_reason == "unload"
    assert "plain" not in running(ollama_sdk)


@pytest.mark.slow
def test_a_slow_load_keeps_the_connection_alive_and_an_early_error_its_status(tmp_path):
    env = {"SCRIPTED_HEARTBEAT": "0.2", "SCRIPTED_LOAD_SECONDS": "1"}
    with Service(tmp_path, scripted=True, env=env) as service:
        device = service.device()
        reply = device.post("/api/generate", json={"model": "plain"})
        assert (reply.text[0], reply.json()["done_reason"]) == (" ", "load")
        assert device.post("/api/generate", json={"model": "absent"}).status_code == 404


def test_keep_alives_add_no_line(ollama_sdk):
    late = script({"sleep": 0.6}, "Late")
    assert [part.response for part in ollama_sdk.generate(MODEL, late, stream=True)] == ["Late", ""]


def test_unicode_line_breaks_do_not_end_a_line(ollama_sdk):
    text = "a\u2028b\u2029c\x85d"
    assert next(ollama_sdk.generate(MODEL, text, stream=True)).response == text


def test_an_early_error_keeps_its_status(scripted, ollama_sdk):
    with pytest.raises(ollama.ResponseError, match="not found") as caught:
        next(ollama_sdk.chat("absent", says("a"), stream=True))
    assert caught.value.status_code == 404
    with ollama_client(scripted, "wrong") as client, pytest.raises(ollama.ResponseError) as caught:
        client.list()
    assert caught.value.status_code == 401


def test_an_error_in_mid_stream_raises_after_the_text_so_far(ollama_sdk):
    stream = ollama_sdk.chat(MODEL, says(script("Half", {"fail": "backend_crashed"})), stream=True)
    assert next(stream).message.content == "Half"
    with pytest.raises(ollama.ResponseError, match="said to fail"):
        next(stream)


def test_both_embedding_calls_agree_with_openais(ollama_sdk, openai_sdk):
    expected = openai_sdk.embeddings.create(model="embedder", input="b", encoding_format="float")
    several = ollama_sdk.embed("embedder", ["a", "b"])
    assert several.embeddings[1] == expected.data[0].embedding
    assert ollama_sdk.embeddings("embedder", "b").embedding == several.embeddings[1]
    assert len(ollama_sdk.embed("embedder", "b", dimensions=3).embeddings[0]) == 3


def test_embedding_nothing_gives_nothing(ollama_sdk):
    assert ollama_sdk.embed("embedder", []).embeddings == []
    assert ollama_sdk.embeddings("embedder", "", keep_alive=0).embedding == []


def test_a_pull_shows_progress_and_its_model_can_be_deleted(admin_sdk):
    first, *middle, last = admin_sdk.pull("owner/fresh", stream=True)
    assert (first.status, last.status) == ("pulling manifest", "success")
    assert [(step.completed, step.total) for step in middle][-2:] == [(750, 1000), (1000, 1000)]
    assert re.fullmatch("sha256:[0-9a-f]{64}", middle[0].digest)
    assert admin_sdk.generate("owner/fresh", "Hi").response == "Hi"
    assert admin_sdk.delete("owner/fresh").status == "success"
    assert "fresh" not in [model.model for model in admin_sdk.list().models]


def test_a_failed_pull_raises_streamed_or_not(admin_sdk):
    with pytest.raises(ollama.ResponseError, match="no such repository"):
        list(admin_sdk.pull("owner/missing", stream=True))
    with pytest.raises(ollama.ResponseError, match="no such repository") as caught:
        admin_sdk.pull("owner/missing")
    assert caught.value.status_code == 404


@pytest.mark.parametrize("call", ["pull", "delete"])
def test_pulling_and_deleting_need_an_admin(ollama_sdk, call):
    with pytest.raises(ollama.ResponseError, match="admin") as caught:
        getattr(ollama_sdk, call)("owner/fresh")
    assert caught.value.status_code == 403


def test_making_models_is_refused_with_the_way_that_works(admin_sdk):
    with pytest.raises(ollama.ResponseError, match="GGUF file"):
        admin_sdk.create("mine", from_="plain")
    with pytest.raises(ollama.ResponseError, match="aliases"):
        admin_sdk.copy("plain", "mine")
