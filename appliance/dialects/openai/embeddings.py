"""`/v1/embeddings`."""

from base64 import b64encode
from typing import Literal

from pydantic import field_validator

from appliance.dialects.fields import Fields, Many, converter
from appliance.dialects.openai.shared import texts_only
from appliance.dialects.results import floats_of
from appliance.protocol.base import JsonObject
from appliance.protocol.requests import EmbeddingRequest, Positive
from appliance.protocol.responses import Embeddings


class EmbeddingsBody(Fields):
    IGNORED = frozenset({"user"})

    model: str
    input: Many[str]
    dimensions: Positive | None = None
    encoding_format: Literal["float", "base64"] = "float"

    @field_validator("input", mode="before")
    @classmethod
    def _texts(cls, value: object) -> object:
        advice = "Send text; in LangChain, set check_embedding_ctx_length=False"
        return texts_only("input", value, advice)


@converter
def to_request(body: EmbeddingsBody) -> EmbeddingRequest:
    return EmbeddingRequest(model=body.model, input=body.input, dimensions=body.dimensions)


def embedding_list(body: EmbeddingsBody, result: Embeddings) -> JsonObject:
    packed = body.encoding_format == "base64"
    return {
        "object": "list",
        "model": result.model,
        "data": [
            {
                "object": "embedding",
                "index": index,
                "embedding": b64encode(vector).decode() if packed else floats_of(vector),
            }
            for index, vector in enumerate(result.vectors)
        ],
        "usage": {"prompt_tokens": result.input_tokens, "total_tokens": result.input_tokens},
    }
