"""Both SDKs against the real models."""

import json
import math
from typing import Literal

import ollama
import openai
import pytest
from pydantic import BaseModel, Field

from tests.support import models
from tests.support.hub import Hub
from tests.support.sdks import ollama_client, openai_client, says
from tests.support.service import Service
from tests.support.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow

FRANCE = "What is the capital of France?"


class Capital(BaseModel):
    city: str = Field(max_length=12)
    large: bool


class Paint(BaseModel):
    colour: Literal["red", "blue"]


class Ring(BaseModel):
    loud: bool


TOOLS = [openai.pydantic_function_tool(Paint), openai.pydantic_function_tool(Ring)]


@pytest.fixture(scope="module")
def token(live):
    return live.token()


@pytest.fixture(scope="module")
def openai_sdk(live, token):
    with openai_client(live, token) as client:
        yield client


@pytest.fixture(scope="module")
def ollama_sdk(live, token):
    with ollama_client(live, token) as client:
        yield client


def test_one_seeded_request_gives_the_same_text_on_every_interface(
    live, token, openai_sdk, ollama_sdk
):
    prompt = "Invent a name for a cat."
    sampling = {"seed": 7, "temperature": 1.0}
    chat = {"model": "chat", "messages": says(prompt)}
    options = sampling | {"num_predict": 12}

    def native(**changes):
        body = {"model": "chat", "input": prompt, "max_output_tokens": 12, **sampling, **changes}
        return live.http(token).post("/lmsp/v1/responses", json=body).json()["output_text"]

    # A cached prompt and a fresh one differ in the last bits of the logits, so cache it first.
    other_seed = native(seed=8)
    chunks = openai_sdk.chat.completions.create(**chat, **sampling, max_tokens=12, stream=True)
    texts = [
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
        openai_sdk.responses.create(
            model="chat", input=prompt, max_output_tokens=12, extra_body=sampling
        ).output_text,
        "".join(p.message.content for p in ollama_sdk.chat(**chat, options=options, stream=True)),
        ollama_sdk.generate("chat", prompt, options=options).response,
    ]
    assert set(texts) == {native()} != {other_seed}


def test_the_parse_helpers_get_their_schema(openai_sdk, ollama_sdk):
    chat = openai_sdk.chat.completions.parse(
        model="chat", messages=says(FRANCE), response_format=Capital, temperature=0, seed=1
    )
    with openai_sdk.responses.stream(
        model="chat", input=FRANCE, text_format=Capital, temperature=0, extra_body={"seed": 1}
    ) as stream:
        response = stream.get_final_response()
    reply = ollama_sdk.chat("chat", says(FRANCE), format=Capital.model_json_schema())
    assert chat.choices[0].message.parsed == response.output_parsed
    assert response.output_parsed.city
    assert json.loads(reply.message.content).keys() == {"city", "large"}


@pytest.mark.parametrize(
    ("choice", "possible"),
    [
        ("required", (Paint, Ring)),
        ({"type": "function", "function": {"name": "Paint"}}, Paint),
        ({"type": "function", "function": {"name": "Ring"}}, Ring),
    ],
)
def test_a_forced_call_is_made_though_the_prompt_asks_for_none(openai_sdk, choice, possible):
    (answer,) = openai_sdk.chat.completions.parse(
        model="chat",
        messages=says("Hello"),
        tools=TOOLS,
        tool_choice=choice,
        parallel_tool_calls=False,
        temperature=0,
    ).choices
    (call,) = answer.message.tool_calls
    assert isinstance(call.function.parsed_arguments, possible)
    assert answer.finish_reason == "tool_calls"


def test_tool_choice_none_gives_no_call_though_the_history_invites_one(openai_sdk):
    function = {"name": "Ring", "arguments": '{"loud": true}'}
    call = {"id": "call_1", "type": "function", "function": function}
    history = [
        *says("Ring."),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Done."},
        *says("Ring."),
    ]
    (answer,) = openai_sdk.chat.completions.create(
        model="chat",
        messages=history,
        tools=TOOLS,
        tool_choice="none",
        max_tokens=24,
        temperature=0,
    ).choices
    assert answer.message.tool_calls is None
    assert answer.message.content
    assert "<tool_call>" not in answer.message.content


def test_streamed_usage_counts_the_cached_prompt(openai_sdk):
    request = {"model": "chat", "messages": says(FRANCE), "max_tokens": 2}
    first = openai_sdk.chat.completions.create(**request).usage
    *_, last = openai_sdk.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage.prompt_tokens) == ([], first.prompt_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens > first.prompt_tokens / 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_raw_prompt_is_continued_with_its_log_probabilities(openai_sdk, ollama_sdk):
    prompt = "One, two, three,"
    (choice,) = openai_sdk.completions.create(
        model="chat", prompt=prompt, max_tokens=3, temperature=0, logprobs=2
    ).choices
    assert choice.text.startswith(" four")
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset[:2] == [len(prompt), len(prompt + " four")]
    options = {"temperature": 0, "num_predict": 3}
    raw = ollama_sdk.generate("chat", prompt, raw=True, logprobs=True, options=options)
    assert [entry.token for entry in raw.logprobs] == choice.logprobs.tokens


def test_log_probabilities_spell_the_answer(openai_sdk):
    settings = {"model": "chat", "top_logprobs": 2, "temperature": 0}
    question = "Hello!"  # The helpers raise unless the model ends its answer by itself.
    with openai_sdk.chat.completions.stream(
        **settings, messages=says(question), logprobs=True, max_tokens=200
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    with openai_sdk.responses.stream(**settings, input=question, max_output_tokens=200) as stream:
        (part,) = stream.get_final_response().output[0].content
    for entries, text in (
        (choice.logprobs.content, choice.message.content),
        (part.logprobs, part.text),
    ):
        assert "".join(entry.token for entry in entries) == text
        assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_a_prompt_past_the_context_is_refused_and_never_cut(openai_sdk, ollama_sdk):
    long = says("word " * 9000)
    with pytest.raises(openai.BadRequestError, match=r"8,?192") as caught:
        openai_sdk.chat.completions.create(model="chat", messages=long, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(ollama.ResponseError, match=r"8,?192") as caught:
        next(ollama_sdk.chat("chat", long, stream=True, options={"num_ctx": 2048}))
    assert caught.value.status_code == 400


def test_num_ctx_causes_no_reload(live, token, ollama_sdk):
    def cached(num_ctx):
        options = {"num_ctx": num_ctx, "num_predict": 1}
        body = {
            "model": "chat",
            "prompt": FRANCE,
            "stream": False,
            "store": False,
            "options": options,
        }
        return live.http(token).post("/api/generate", json=body).json()["prompt_eval_cached_count"]

    cached(2048)
    # The prompt never reached the disk, so a reload would have lost it.
    assert cached(4096.0) > 20
    assert [m.context_length for m in ollama_sdk.ps().models if "smollm2" in m.model] == [8192]


def test_keep_alive_sets_when_a_model_expires(ollama_sdk):
    def expiry(keep_alive):
        ollama_sdk.generate("chat", keep_alive=keep_alive)
        return next((m.expires_at for m in ollama_sdk.ps().models if "smollm2" in m.model), None)

    assert expiry(300) < expiry("1h") < expiry("-1s")
    assert expiry(0) is None


def test_embeddings_put_like_texts_together_on_both_interfaces(live, token, ollama_sdk):
    texts = ["A cat sleeps.", "The kitten is napping.", "Interest rates rose."]
    with openai_client(live, token, strict=False) as client:
        cat, kitten, rates = (
            entry.embedding
            for entry in client.embeddings.create(model="embedder", input=texts).data
        )
        short = client.embeddings.create(model="embedder", input=texts[0], dimensions=64)
    assert math.dist(cat, kitten) < math.dist(cat, rates) - 0.2
    assert math.dist(cat, ollama_sdk.embed("embedder", texts).embeddings[0]) < 0.01
    assert len(short.data[0].embedding) == 64
    assert math.hypot(*short.data[0].embedding) == pytest.approx(1, abs=1e-3)


def test_a_long_text_is_cut_for_embedding_only_on_request(ollama_sdk):
    with pytest.raises(ollama.ResponseError) as caught:
        ollama_sdk.embed("embedder", "word " * 600)
    assert caught.value.status_code == 400
    assert ollama_sdk.embed("embedder", "word " * 600, truncate=True).prompt_eval_count <= 512


def test_only_an_admin_unloads_a_pinned_model(tmp_path):
    name = models.embedder().stem
    config = f'models."{name}".pin = true'
    with Service(tmp_path, models=[models.embedder()], config=config) as service:
        user, admin = (ollama_client(service, service.token(admin=flag)) for flag in (False, True))
        user.generate(name)
        with pytest.raises(ollama.ResponseError, match="pinned"):
            user.generate(name, keep_alive=0)
        assert len(user.ps().models) == 1
        admin.generate(name, keep_alive=0)
        assert not user.ps().models


def test_a_model_pulled_and_held_as_home_assistant_does_still_makes_room(tmp_path):
    pulled, other = tmp_path / "Llama-3.2-3B-Instruct-Q4_K_M.gguf", tmp_path / "other.gguf"
    write_tiny_model(pulled)
    write_tiny_model(other, seed=1)
    with Hub() as hub:
        hub.add("bartowski/Llama-3.2-3B-Instruct-GGUF", {pulled.name: pulled.read_bytes()})
        config = f'hub.url = "{hub.url}"\nmemory.limit = "180MiB"'
        with Service(tmp_path / "box", models=[other], config=config) as service:
            client = ollama_client(service, service.token(admin=True))
            assert client.pull("llama3.2:latest").status == "success"
            loaded = []
            for name in ("llama3.2:latest", "other"):
                client.chat(name, says("a"), keep_alive=-1, options={"num_predict": 1})
                loaded.append([model.model.split("-")[0] for model in client.ps().models])
    assert loaded == [["llama"], ["other"]]
