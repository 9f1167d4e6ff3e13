"""No field of the SDKs' requests is dropped without a decision, and the manual tells of each."""

from pathlib import Path
from typing import Literal, get_args, get_origin

import ollama._types as ollama_types
import pytest
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params, response_retrieve_params
from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

from appliance.dialects.fields import Fields
from appliance.dialects.ollama import embeddings as ollama_embeddings
from appliance.dialects.ollama import models as ollama_models
from appliance.dialects.ollama import request as ollama_request
from appliance.dialects.openai import completions, embeddings
from appliance.dialects.openai.chat.request import ChatBody
from appliance.dialects.openai.responses.request import ResponseBody, RetrieveQuery
from appliance.protocol.base import validate
from appliance.protocol.errors import Problem

ENDPOINTS = [
    (chat_params.CompletionCreateParamsStreaming, ChatBody),
    (completion_create_params.CompletionCreateParamsStreaming, completions.CompletionBody),
    (embedding_create_params.EmbeddingCreateParams, embeddings.EmbeddingsBody),
    (response_create_params.ResponseCreateParamsStreaming, ResponseBody),
    (response_retrieve_params.ResponseRetrieveParamsStreaming, RetrieveQuery),
    (ollama_types.ChatRequest, ollama_request.ChatBody),
    (ollama_types.GenerateRequest, ollama_request.GenerateBody),
    (ollama_types.EmbedRequest, ollama_embeddings.EmbedBody),
    (ollama_types.EmbeddingsRequest, ollama_embeddings.EmbeddingsBody),
    (ollama_types.ShowRequest, ollama_models.ShowBody),
    (ollama_types.PullRequest, ollama_models.PullBody),
    (ollama_types.DeleteRequest, ollama_models.ModelBody),
]


def fields_of(shape):
    if is_typeddict(shape):
        return get_type_hints(shape)
    shape.model_rebuild()
    return {field.alias or name: field.annotation for name, field in shape.model_fields.items()}


def objects_in(annotation):
    is_class = isinstance(annotation, type) and get_origin(annotation) is None
    if is_typeddict(annotation) or (is_class and issubclass(annotation, BaseModel)):
        return [annotation]
    return [found for argument in get_args(annotation) for found in objects_in(argument)]


def literals_in(annotation):
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return {value for argument in get_args(annotation) for value in literals_in(argument)}


def reads(ours, theirs):
    """Whether our shape takes objects of theirs. One that no shape takes is refused by its type."""
    for tag in ("type", "role"):
        sent = literals_in(fields_of(theirs).get(tag))
        if sent and tag in fields_of(ours) and not sent & literals_in(fields_of(ours)[tag]):
            return False
    return True


def undecided(theirs, ours):
    honoured = fields_of(ours)
    decided = {*getattr(ours, "IGNORED", ()), *getattr(ours, "REFUSED", ())}
    for name, annotation in fields_of(theirs).items():
        if name in honoured:
            for inner in objects_in(annotation):
                for shape in objects_in(honoured[name]):
                    if reads(shape, inner):
                        yield from undecided(inner, shape)
        elif name not in decided:
            yield f"{theirs.__name__}.{name}"


def all_shapes(base=Fields):
    return [found for shape in base.__subclasses__() for found in (shape, *all_shapes(shape))]


@pytest.mark.parametrize(("theirs", "ours"), ENDPOINTS)
def test_every_field_of_the_sdks_is_honoured_ignored_or_refused(theirs, ours):
    assert list(undecided(theirs, ours)) == []


def test_the_walk_finds_a_forgotten_field_deep_in_a_request(monkeypatch):
    monkeypatch.setattr("appliance.dialects.openai.chat.request.ImageUrl.IGNORED", frozenset())
    assert list(undecided(*ENDPOINTS[0])) == ["ImageURL.detail"]


def test_no_field_is_on_two_lists():
    for shape in all_shapes():
        names = [*fields_of(shape), *shape.IGNORED, *shape.REFUSED]
        assert len(names) == len(set(names)), shape


def test_a_refusal_names_its_field():
    refused = [(shape, name) for shape in all_shapes() for name in shape.REFUSED]
    assert len(refused) > 20
    for shape, name in refused:
        with pytest.raises(Problem, match=f"^{name} cannot be honoured") as caught:
            validate(shape, {name: {}})
        assert (caught.value.status, caught.value.param) == (400, name)


def test_the_manual_lists_every_ignored_and_refused_field():
    manual = (Path(__file__).parents[2] / "docs" / "clients.md").read_text()
    names = {name for shape in all_shapes() for name in (*shape.IGNORED, *shape.REFUSED)}
    assert {name for name in names if f"`{name}`" not in manual} == set()
