"""Ollama's lines and embeddings, read."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.json import Decoder, encode

from appliance.dialects.openai.outgoing.pieces import (
    CallPiece,
    Count,
    Piece,
    Token,
    decoded,
    logprob_of,
)
from appliance.protocol.responses import StopReason, Usage

_STOP_REASONS: dict[str, StopReason] = {"stop": "stop", "length": "length"}


class _Function(Struct):
    name: str
    arguments: dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str = ""


class _Message(Struct):
    content: str = ""
    thinking: str = ""
    tool_calls: list[_Call] | None = None


class _Line(Struct):
    message: _Message = field(default_factory=_Message)
    response: str = ""
    thinking: str = ""
    logprobs: list[Token] | None = None
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: Count = 0
    prompt_eval_cached_count: Count = 0
    eval_count: Count = 0
    error: object = None


class _Embeddings(Struct):
    embeddings: list[list[float]]
    prompt_eval_count: Count = 0


_LINE, _EMBEDDINGS = Decoder(_Line), Decoder(_Embeddings)


def read_line(data: bytes) -> Piece | None:
    if not data.strip():
        return None
    line = decoded(_LINE, data)
    piece = Piece(
        text=line.message.content or line.response,
        reasoning=line.message.thinking or line.thinking,
        calls=list(map(_call, line.message.tool_calls or ())),
        logprobs=list(map(logprob_of, line.logprobs or ())),
        failed=bool(line.error),
    )
    if line.done:
        piece.last = True
        piece.stop_reason = _STOP_REASONS.get(line.done_reason)
        piece.usage = Usage(
            input_tokens=line.prompt_eval_count,
            cached_tokens=line.prompt_eval_cached_count,
            output_tokens=line.eval_count,
        )
    return piece


def _call(call: _Call) -> CallPiece:
    return CallPiece(
        None, call.id, call.function.name, encode(call.function.arguments or {}).decode()
    )


def read_embeddings(body: bytes) -> tuple[Sequence[Sequence[float]], int]:
    """The vectors, and the tokens that they took."""
    reply = decoded(_EMBEDDINGS, body)
    return reply.embeddings, reply.prompt_eval_count
