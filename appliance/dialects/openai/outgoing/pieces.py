"""One line of a server's stream in LMSP's terms, and how a server's JSON is read."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.json import Decoder

from appliance.protocol.errors import Problem
from appliance.protocol.responses import Logprob, StopReason, TokenLogprob, Usage

T = TypeVar("T")

Count = Annotated[int, Meta(ge=0, le=2**53)]
# What OpenAI reports for a token that cannot occur. JSON has no infinity, so others send null.
_IMPOSSIBLE = -9999.0


class CallPiece(Struct):
    index: int | None
    """Pieces with the same index make one call. Without one, the piece is a whole call."""
    id: str
    name: str
    arguments: str


class Piece(Struct):
    text: str = ""
    reasoning: str = ""
    calls: Sequence[CallPiece] = ()
    logprobs: Sequence[Logprob] = ()
    stop_reason: StopReason | None = None
    usage: Usage | None = None
    last: bool = False
    failed: bool = False
    """The line holds an error in place of output."""


class Token(Struct):
    token: str = ""
    logprob: float | None = None
    bytes: list[Annotated[int, Meta(ge=0, le=255)]] | None = None
    top_logprobs: "list[Token] | None" = None


def logprob_of(token: Token) -> Logprob:
    others = [_plain(other) for other in token.top_logprobs or ()]
    return Logprob(**dict(_plain(token)), top_logprobs=others)


def _plain(token: Token) -> TokenLogprob:
    return TokenLogprob(
        token=token.token,
        bytes=list(token.token.encode()) if token.bytes is None else token.bytes,
        logprob=_IMPOSSIBLE if token.logprob is None else token.logprob,
    )


def unreadable(what: str) -> Problem:
    return Problem(
        "upstream_error", f"The upstream sent {what}. Check its `kind` and `url`, and its own log."
    )


def decoded(decoder: Decoder[T], data: bytes) -> T:
    """The library's message can quote the data, so it is left out."""
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise unreadable("something that its API does not define") from None
