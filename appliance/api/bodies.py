"""Reads and writes JSON bodies, so that a large one neither stalls nor swamps the gateway."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json
from quart import Response, request

from appliance.api.context import call, core
from appliance.core.admission import revoked
from appliance.protocol.base import validate
from appliance.protocol.errors import Problem
from appliance.protocol.json_text import MAX_VALUES, VALUE_BYTES, count_values, parse_json
from appliance.protocol.responses import Embeddings

T = TypeVar("T", bound=BaseModel)
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

# Work on more than this is done in a thread, so that the others' streams go on meanwhile.
_QUICK_BYTES = 64 * 2**10
# Work on more than this takes turns. Threads share one interpreter, so several at once would be no
# faster, and the event loop would wait behind each of them.
_LARGE_BYTES = 4 * 2**20
_LARGE_WORK = ThreadPoolExecutor(1, "large-bodies")


async def body(shape: type[T] | TypeAdapter[T]) -> T:
    """The body as JSON, whatever its content type says: `curl -d` calls it a form."""
    data = await _received()
    values = await _aside(len(data), lambda: count_values(data))
    if values > MAX_VALUES:
        raise Problem("too_large", f"The body has over {MAX_VALUES} JSON values. Send fewer.")
    call().reserve(values * VALUE_BYTES)
    call().footprint = len(data) + values * VALUE_BYTES
    given = await convert(lambda text: validate(shape, parse_json(text or b"{}")), data)
    # The token was checked before the body came, which its sender can put off for minutes.
    if (device := call().device) and not core().devices.exists(device.id):
        raise revoked()
    return given


async def convert(converter: Callable[[*Ts], R], *arguments: *Ts) -> R:
    """Call a function whose time grows with the request's body."""
    return await _aside(call().footprint, lambda: converter(*arguments))


def reply(content: object, status: int = 200) -> Response:
    """It counts as a body does until its reader has taken it, and only a GET is refused for it."""
    text = to_json(content)
    share = core().memory.share(accepted=request.method != "GET")
    call().cleanup.enter_context(share)(len(text))
    return Response(text, status, content_type="application/json")


async def vectors_reply(result: Embeddings, encode: Callable[[Embeddings], object]) -> Response:
    return reply(await _aside(sum(map(len, result.vectors)), lambda: encode(result)))


async def _received() -> bytes:
    seconds = core().settings.limits.stall_seconds
    # Quart's own limit is an `asyncio.wait_for`, which on Python 3.11 loses the cancellation of a
    # request whose client leaves with its last byte. The model would answer nobody.
    try:
        async with asyncio.timeout(seconds):
            data = await request.get_data(cache=False)
    except TimeoutError:
        detail = f"The body took over {seconds:g} s (limits.stall_seconds)."
        raise Problem("request_timeout", detail) from None
    if refusal := call().refusal:
        raise refusal
    assert isinstance(data, bytes)
    return b"" if data.isspace() else data


async def _aside(size: int, work: Callable[[], R]) -> R:
    if size <= _QUICK_BYTES:
        return work()
    threads = _LARGE_WORK if size > _LARGE_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(threads, work)
