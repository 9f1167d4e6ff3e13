"""Chat Completions, Completions, embeddings and models, through the SDK."""

import json

import openai
import pytest
from pydantic import BaseModel

from tests.support.scripted import MODEL, script
from tests.support.sdks import openai_client, says

TWO_CALLS = script(
    {"reasoning": "Both."},
    {"call": "Weather", "arguments": {"city": "Oslo"}},
    {"call": "Weather", "arguments": {"city": "Köln"}},
)


class Weather(BaseModel):
    city: str


@pytest.fixture
def chat(openai_sdk):
    return lambda text, **fields: openai_sdk.chat.completions.create(
        **{"model": MODEL, "messages": says(text), **fields}
    )


def test_models_are_those_of_the_catalog(scripted, openai_sdk):
    native = scripted.device().get("/lmsp/v1/models").json()["data"]
    assert [model.id for model in openai_sdk.models.list()] == [model["id"] for model in native]
    assert openai_sdk.models.retrieve("Scripted:latest").id == MODEL
    with pytest.raises(openai.NotFoundError, match="owner/absent"):
        openai_sdk.models.retrieve("owner/absent")


def test_an_answer_has_its_text_reasoning_and_usage(chat):
    answer = chat(script({"reasoning": "Hm."}, "Yes", "."))
    (choice,) = answer.choices
    assert (choice.message.content, choice.message.reasoning_content) == ("Yes.", "Hm.")
    assert choice.finish_reason == "stop"
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (10, 13)


def test_two_streamed_calls_have_their_own_index_and_id(chat):
    choices = [chunk.choices[0] for chunk in chat(TWO_CALLS, stream=True)]
    calls = [call for choice in choices for call in choice.delta.tool_calls or ()]
    assert [call.index for call in calls] == [0, 1]
    assert calls[0].id != calls[1].id
    assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Oslo", "Köln"]
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["tool_calls"]


def test_the_stream_helper_arrives_at_what_parse_gives(openai_sdk):
    tools = [openai.pydantic_function_tool(Weather)]
    request = {"model": MODEL, "messages": says(TWO_CALLS), "tools": tools}
    with openai_sdk.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for answer in (streamed, openai_sdk.chat.completions.parse(**request)):
        message = answer.choices[0].message
        cities = [call.function.parsed_arguments.city for call in message.tool_calls]
        assert (cities, message.reasoning_content) == (["Oslo", "Köln"], "Both.")


def test_an_answer_can_be_sent_back_as_it_came(chat):
    message = chat(TWO_CALLS).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "Rain"} for c in message.tool_calls
    ]
    history = [*says(script({"show": "request"})), message, *results]
    seen = json.loads(chat("", messages=history).choices[0].message.content)["input"]
    assert seen[1]["text"] == "Both."
    assert [item["id"] for item in seen[2:4]] == [item["call_id"] for item in seen[4:]]


def test_usage_comes_in_a_last_chunk_without_choices_and_only_on_request(chat):
    *others, last = chat("a b", stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.prompt_tokens_details.cached_tokens) == ([], 4)
    assert all(chunk.choices and chunk.usage is None for chunk in others)
    assert all(chunk.choices and chunk.usage is None for chunk in chat("a b", stream=True))


def test_several_choices_are_kept_apart(openai_sdk, chat):
    with openai_sdk.chat.completions.stream(model=MODEL, messages=says("a b c"), n=3) as stream:
        streamed = stream.get_final_completion()
    for answer in (streamed, chat("a b c", n=3)):
        found = [(c.index, c.message.content, c.finish_reason) for c in answer.choices]
        assert found == [(index, "a b c", "stop") for index in range(3)]


def test_the_limit_is_the_finish_reason(chat):
    assert chat("a b c", max_tokens=2).choices[0].finish_reason == "length"


def test_keep_alives_are_sent_and_skipped(openai_sdk):
    request = {"model": MODEL, "messages": says(script({"sleep": 0.6}, "Late")), "stream": True}
    raw = openai_sdk.chat.completions.with_raw_response.create(**request)
    assert raw.http_response.read().startswith(b": keep-alive\n\n")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in raw.parse()) == "Late"


def test_a_stream_ends_with_done_and_survives_unicode_line_breaks(scripted):
    text = "a\u2028b\u2029c\x85d"
    body = {"model": MODEL, "messages": says(text), "stream": True}
    reply = scripted.device().post("/v1/chat/completions", json=body)
    *chunks, last = (line.removeprefix("data: ") for line in reply.text.splitlines() if line)
    assert (json.loads(chunks[1])["choices"][0]["delta"]["content"], last) == (text, "[DONE]")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("code", "exception"),
    [
        ("context_length_exceeded", openai.BadRequestError),
        ("model_not_found", openai.NotFoundError),
        ("quota_exceeded", openai.RateLimitError),
        ("insufficient_memory", openai.InternalServerError),
    ],
)
def test_an_early_error_raises_by_its_status(chat, code, exception, stream):
    with pytest.raises(exception) as caught:
        chat(script({"fail": code}), stream=stream)
    assert caught.value.code == code


def test_an_error_in_mid_stream_raises_after_the_text_so_far(chat):
    stream = chat(script("Half", {"fail": "backend_crashed"}), stream=True)
    assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "Half"]
    with pytest.raises(openai.APIError, match="said to fail") as caught:
        next(stream)
    assert caught.value.code == "backend_crashed"


def test_a_wrong_key_raises_an_authentication_error(scripted):
    with openai_client(scripted, "sk-other") as client, pytest.raises(openai.AuthenticationError):
        client.models.list()


def test_a_refused_field_is_the_errors_param(chat):
    with pytest.raises(openai.BadRequestError) as caught:
        chat("a", web_search_options={})
    assert (caught.value.param, caught.value.code) == ("web_search_options", "unsupported")


def test_an_image_reaches_a_model_that_sees_and_is_refused_by_another(chat):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    content = [{"type": "text", "text": script({"show": "request"})}, image]
    assert '"data":"AAAA"' in chat(content).choices[0].message.content
    with pytest.raises(openai.BadRequestError, match="image"):
        chat(content, model="plain")


def test_a_chat_completion_is_not_stored(openai_sdk, chat):
    ulid = chat("a", store=True).id.removeprefix("chatcmpl-")
    with pytest.raises(openai.NotFoundError):
        openai_sdk.responses.retrieve(f"resp_{ulid}")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_completion_streams_what_it_gives_whole(scripted, openai_sdk):
    request = {"model": MODEL, "prompt": "a b c"}
    assert openai_sdk.completions.create(**request).choices[0].text == "a b c"
    # The SDK's type for these chunks has no room for the null that every server sends.
    with openai_client(scripted, scripted.token(), strict=False) as lenient:
        choices = [chunk.choices[0] for chunk in lenient.completions.create(**request, stream=True)]
    assert ("".join(c.text for c in choices), choices[-1].finish_reason) == ("a b c", "stop")


def test_embeddings_are_the_same_in_base64_and_as_floats(openai_sdk):
    request = {"model": "embedder", "input": ["a", "b c"], "dimensions": 4}
    raw = openai_sdk.embeddings.with_raw_response.create(**request, encoding_format="base64")
    assert isinstance(raw.http_response.json()["data"][0]["embedding"], str)
    floats = openai_sdk.embeddings.create(**request, encoding_format="float")
    assert [(entry.index, len(entry.embedding)) for entry in floats.data] == [(0, 4), (1, 4)]
    assert floats.usage.total_tokens == 3
    # By default the SDK asks for base 64, and decodes it only after its strict check.
    lenient = openai_sdk.copy(_extra_kwargs={"_strict_response_validation": False})
    assert lenient.embeddings.create(**request).data == floats.data


@pytest.mark.parametrize("ids", [[9906, 1917], [[9906], [1917]]])
def test_token_ids_are_refused_with_the_setting_that_sends_text(openai_sdk, ids):
    with pytest.raises(openai.BadRequestError, match=r"token ids.*check_embedding_ctx_length"):
        openai_sdk.embeddings.create(model="embedder", input=ids)
