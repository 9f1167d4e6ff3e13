"""`/v1/completions`: a raw prompt continued, or a gap filled."""

from pydantic import Field, field_validator

from appliance.dialects.fields import Many, Refusal, converter, unsupported
from appliance.dialects.openai.chunks import ChunkStream, envelope, usage_object
from appliance.dialects.openai.shared import Generation, StreamOptions, texts_only
from appliance.protocol.base import Bool, Int, JsonObject
from appliance.protocol.events import Delta, TextDelta
from appliance.protocol.requests import Positive, ResponseRequest, TopLogprobs
from appliance.protocol.responses import Logprob, Response

_PREFIX, _KIND = "cmpl-", "text_completion"


class CompletionBody(Generation):
    IGNORED = frozenset({"user"})
    REFUSED = {
        "best_of": Refusal("ask for n choices with logprobs, and pick one", unless=(1,)),
        "echo": Refusal("the prompt is neither repeated nor scored; leave it out", unless=(False,)),
    }

    prompt: Many[str] = Field(min_length=1)
    suffix: str = ""
    max_tokens: Positive = 16
    n: Int = 1
    logprobs: TopLogprobs | None = None
    store: Bool = True
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    @field_validator("prompt", mode="before")
    @classmethod
    def _texts(cls, value: object) -> object:
        return texts_only("prompt", value, "Send text")


@converter
def to_request(body: CompletionBody) -> ResponseRequest:
    if len(body.prompt) > 1:
        raise unsupported("prompt", "send each prompt as a request; they are batched all the same")
    return ResponseRequest(
        **body.settings(max_output_tokens=body.max_output_tokens or body.max_tokens),
        input=body.prompt[0],
        raw=not body.suffix,
        suffix=body.suffix or None,
        n=body.n,
        logprobs=body.logprobs,
        store=False,
        disk_cache=body.store,
    )


def completion(body: CompletionBody, response: Response) -> JsonObject:
    choices = [
        {
            "index": index,
            "text": choice.output_text,
            "logprobs": _logprobs(choice.logprobs, len(body.prompt[0])),
            "finish_reason": choice.stop_reason,
        }
        for index, choice in enumerate(response.choices)
    ]
    usage = usage_object(response.usage)
    return envelope(response, _PREFIX, _KIND) | {"choices": choices, "usage": usage}


class CompletionStream(ChunkStream):
    def __init__(self, body: CompletionBody) -> None:
        super().__init__(_PREFIX, _KIND, body.stream_options)
        self._offsets = [len(body.prompt[0])] * body.n

    def _opening(self) -> list[JsonObject]:
        return []

    def _piece(self, delta: Delta) -> JsonObject:
        if not isinstance(delta, TextDelta):
            return self._closing(delta.choice)
        logprobs = _logprobs(delta.logprobs, self._offsets[delta.choice])
        self._offsets[delta.choice] += len(delta.delta)
        return {"index": delta.choice, "text": delta.delta, "logprobs": logprobs}

    def _closing(self, index: int) -> JsonObject:
        return {"index": index, "text": "", "logprobs": None}


def _logprobs(logprobs: list[Logprob] | None, offset: int) -> JsonObject | None:
    """`offset` counts characters from the start of the prompt."""
    if logprobs is None:
        return None
    offsets = []
    for logprob in logprobs:
        offsets.append(offset)
        # A token may hold part of a character, so count the bytes that begin one.
        offset += sum(byte & 0xC0 != 0x80 for byte in logprob.bytes)
    return {
        "tokens": [logprob.token for logprob in logprobs],
        "token_logprobs": [logprob.logprob for logprob in logprobs],
        "top_logprobs": [
            {other.token: other.logprob for other in (*logprob.top_logprobs, logprob)}
            for logprob in logprobs
        ],
        "text_offset": offsets,
    }
