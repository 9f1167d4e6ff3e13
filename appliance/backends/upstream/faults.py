"""What went wrong with an upstream, as the problem that a caller is told.

An upstream's own words may quote a prompt or the key. They go to the caller whose request they
are about, less the key, and nowhere else.
"""

import errno
import os
import re
import socket
import ssl
from collections.abc import Iterator

import httpx2

from appliance.protocol.errors import Problem
from appliance.protocol.json_text import json_object

_RETRY_SECONDS = 5
_QUOTED_CHARACTERS = 400
# Servers agree on no code for these, and not even on the status.
_CODE_BY_WORDS = {
    "context_length_exceeded": re.compile(
        "exceeds the (available )?context|maximum context length|larger than the max context"
        "|longer than the maximum model length|greater than max_model_len|too large to process"
    ),
    "invalid_schema": re.compile("invalid JSON schema|JSON schema (error|conversion failed)"),
    "insufficient_memory": re.compile("requires more system memory"),
}
_CODE_BY_STATUS = {
    400: "invalid_request",
    404: "model_not_found",
    413: "too_large",
    422: "invalid_request",
    501: "unsupported",
}
_BUSY = {408, 429, 503}
# What a proxy in front makes of a connection that ended or stayed silent.
_DROPPED = {502, 504}


class Absent(Problem):
    """The upstream is not there, or not ready. The same request may work later."""

    def __init__(self, name: str, what: str) -> None:
        super().__init__(
            "backend_unavailable", f"The upstream {name} {what}.", retry_after=_RETRY_SECONDS
        )


class Dropped(Absent):
    """It had the request when the connection ended."""


class Silent(Absent):
    """It left the request unanswered."""


class Refused(Problem):
    """It answered, with an error."""

    def __init__(self, code: str, summary: str, words: str = "") -> None:
        super().__init__(code, f'{summary} It said: "{words}"' if words else summary)
        self.summary = summary

    def unquoted(self) -> Problem:
        """Fit for a log, and for callers other than the one who asked."""
        return Problem(self.code, self.summary)


def refusal(name: str, status: int, body: bytes, key: str | None) -> Problem:
    """`status` is 200 for an error inside a stream."""
    if status in _BUSY:
        return Absent(name, f"is busy or not ready (HTTP {status})")
    if status in _DROPPED:
        return Dropped(name, f"gave its proxy no answer (HTTP {status})")
    if status in (401, 403):
        return Problem(
            "upstream_error",
            f"The upstream {name} refuses the appliance (HTTP {status}). Check its key_file.",
        )
    if 300 <= status < 400:
        return Problem(
            "upstream_error",
            f"The upstream {name} redirects, which is not followed. Correct its url.",
        )
    words, inner_status = _error_in(body)
    words = words.replace(key, "[key]") if key else words
    status = inner_status if status == 200 and inner_status else status
    code = next((code for code, sign in _CODE_BY_WORDS.items() if sign.search(words)), None)
    code = code or _CODE_BY_STATUS.get(status, "upstream_error")
    verb = "failed" if code == "upstream_error" else "refused the request"
    summary = f"The upstream {name} {verb}{'' if status == 200 else f' (HTTP {status})'}."
    printable = (char if char.isprintable() else " " for char in words[:_QUOTED_CHARACTERS])
    return Refused(code, summary, "".join(printable))


def _error_in(body: bytes) -> tuple[str, int | None]:
    """The message, and the status that it claims. A page of HTML has neither."""
    _, brace, rest = body.decode(errors="replace").partition("{")
    outer = json_object(brace + rest) or {}
    error = outer.get("error") or outer
    if not isinstance(error, dict):
        error = {"message": error}
    message, status = error.get("message") or error.get("detail"), error.get("code")
    words = message if isinstance(message, str) else ""
    return words, status if status in range(400, 600) else None


def broken(name: str, error: httpx2.TransportError) -> Absent:
    """The library's message can quote what the upstream sent, so only the cause is told."""
    if not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
        return Dropped(name, "broke off the connection")
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            why = f"has a certificate that is not trusted ({cause.verify_message})"
            return Absent(name, f"{why}. Check its url and authority_file")
        if isinstance(cause, ssl.SSLError):
            return Absent(name, "does not speak TLS. Check its url")
        if isinstance(cause, socket.gaierror):
            return Absent(name, "has a host name that does not resolve. Check its url")
        if isinstance(cause, OSError) and cause.errno in errno.errorcode:
            why = os.strerror(cause.errno or 0).lower()
            return Absent(name, f"cannot be reached ({why}). Start it, or check its url")
    return Absent(name, "cannot be reached. Start it, or check its url")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = (
            error.exceptions[0]
            if isinstance(error, BaseExceptionGroup)
            else error.__cause__ or error.__context__
        )
