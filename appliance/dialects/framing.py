"""How a stream's objects are written: as server-sent events or as lines of JSON."""

import msgspec

from appliance.protocol.base import JsonObject

SSE_KEEP_ALIVE = b": keep-alive\n\n"
# Ollama's clients parse every line, and fail on an empty one. Blanks before an object are JSON.
LINE_KEEP_ALIVE = b" "

_encode = msgspec.json.Encoder().encode


def _json(value: JsonObject) -> bytes:
    data = _encode(value)
    if data.isascii():
        return data
    # JSON may hold these three as they are, but httpx ends a line at each of them.
    return (
        data.replace(b"\xc2\x85", rb"\u0085")
        .replace(b"\xe2\x80\xa8", rb"\u2028")
        .replace(b"\xe2\x80\xa9", rb"\u2029")
    )


def line(value: JsonObject) -> bytes:
    return _json(value) + b"\n"


def sse(value: JsonObject) -> bytes:
    return b"data: %b\n\n" % _json(value)


def named_sse(value: JsonObject) -> bytes:
    return b"event: %b\n%b" % (value["type"].encode(), sse(value))
