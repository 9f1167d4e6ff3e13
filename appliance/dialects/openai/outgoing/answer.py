"""A server's chunks and embeddings, read."""

import binascii
import struct
from collections.abc import Sequence

from msgspec import Struct
from msgspec.json import Decoder

from appliance.dialects.openai.outgoing.pieces import (
    CallPiece,
    Count,
    Piece,
    Token,
    decoded,
    logprob_of,
    unreadable,
)
from appliance.dialects.results import floats_of
from appliance.protocol.responses import Logprob, StopReason, Usage

# Any other reason, such as vLLM's `abort`, means that the answer is not whole.
_STOP_REASONS: dict[str, StopReason] = {"stop": "stop", "tool_calls": "stop", "length": "length"}


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(Struct):
    index: Count | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Logprobs(Struct):
    content: list[Token] | None = None
    # The older form, of Completions.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Usage(Struct):
    prompt_tokens: Count = 0
    completion_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None


class _Embedding(Struct):
    index: Count
    embedding: str | list[float]


class _Embeddings(Struct):
    data: list[_Embedding]
    usage: _Usage | None = None


_CHUNK, _EMBEDDINGS = Decoder(_Chunk), Decoder(_Embeddings)


def read_line(line: bytes) -> Piece | None:
    """One line of the event stream. Comments and fields other than `data` say nothing."""
    if not line.startswith(b"data:"):
        return Piece(failed=True) if line.startswith(b"error:") else None
    data = line[5:].strip()
    if not data:
        return None
    if data == b"[DONE]":
        return Piece(last=True)
    chunk = decoded(_CHUNK, data)
    piece = _piece(chunk.choices[0]) if chunk.choices else Piece()
    if chunk.usage:
        piece.usage = _usage(chunk.usage)
    if chunk.error:
        piece.failed = True
    return piece


def _piece(choice: _Choice) -> Piece:
    delta = choice.delta or _Delta()
    piece = Piece(
        text=delta.content or choice.text or "",
        reasoning=delta.reasoning or delta.reasoning_content or "",
    )
    if delta.tool_calls:
        piece.calls = list(map(_call, delta.tool_calls))
    if choice.logprobs:
        piece.logprobs = _logprobs(choice.logprobs)
    if choice.finish_reason:
        piece.stop_reason = _STOP_REASONS.get(choice.finish_reason)
        piece.failed = piece.stop_reason is None
    return piece


def _call(call: _Call) -> CallPiece:
    function = call.function or _Function()
    return CallPiece(call.index, call.id or "", function.name or "", function.arguments or "")


def _logprobs(given: _Logprobs) -> list[Logprob]:
    tokens = given.content or list(map(Token, given.tokens or (), given.token_logprobs or ()))
    for token, others in zip(tokens, given.top_logprobs or (), strict=False):
        token.top_logprobs = [Token(text, value) for text, value in (others or {}).items()]
    return list(map(logprob_of, tokens))


def _usage(usage: _Usage) -> Usage:
    return Usage(
        input_tokens=usage.prompt_tokens,
        cached_tokens=(usage.prompt_tokens_details or _Details()).cached_tokens or 0,
        output_tokens=usage.completion_tokens or 0,
        reasoning_tokens=(usage.completion_tokens_details or _Details()).reasoning_tokens or 0,
    )


def read_embeddings(body: bytes) -> tuple[Sequence[Sequence[float]], int]:
    """The vectors in the order of the inputs, and the tokens that they took."""
    reply = decoded(_EMBEDDINGS, body)
    vectors = [entry.embedding for entry in sorted(reply.data, key=lambda entry: entry.index)]
    try:
        floats = [floats_of(binascii.a2b_base64(v)) if isinstance(v, str) else v for v in vectors]
    except (ValueError, struct.error):
        raise unreadable("a vector that is not floats in base 64") from None
    return floats, reply.usage.prompt_tokens if reply.usage else 0
