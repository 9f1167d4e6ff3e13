"""`/api/embed`, and the older `/api/embeddings` for one text."""

from appliance.dialects.fields import TextOr, converter
from appliance.dialects.ollama.answer import nanoseconds
from appliance.dialects.ollama.options import RunBody
from appliance.dialects.results import floats_of
from appliance.protocol.base import Bool, JsonObject
from appliance.protocol.requests import Count, EmbeddingRequest
from appliance.protocol.responses import Embeddings

_NOT_FOR_EMBEDDING = frozenset({"options", "runner"})


class EmbedBody(RunBody):
    IGNORED = _NOT_FOR_EMBEDDING

    input: TextOr[str] = ""
    truncate: Bool = False
    """Ollama cuts a long text unless told not to. The appliance cuts nothing unasked."""
    dimensions: Count = 0


class EmbeddingsBody(RunBody):
    IGNORED = _NOT_FOR_EMBEDDING

    prompt: str = ""

    def as_embed(self) -> EmbedBody:
        return EmbedBody(model=self.model, input=self.prompt, keep_alive=self.keep_alive)


@converter
def to_request(body: EmbedBody) -> EmbeddingRequest:
    return EmbeddingRequest(
        model=body.model,
        input=[body.input] if isinstance(body.input, str) else body.input,
        dimensions=body.dimensions or None,
        truncate=body.truncate,
        keep_alive=body.keep_alive,
    )


def embed_answer(body: EmbedBody, result: Embeddings, seconds: float) -> JsonObject:
    return {
        "model": body.model,
        "embeddings": [floats_of(vector) for vector in result.vectors],
        "total_duration": nanoseconds(seconds),
        "prompt_eval_count": result.input_tokens,
    }


def embeddings_answer(result: Embeddings) -> JsonObject:
    return {"embedding": floats_of(b"".join(result.vectors))}
