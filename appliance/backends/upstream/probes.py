"""Finds out what a model can do by trying, where its server does not say."""

import base64
import struct
import zlib

from appliance.backends.upstream.faults import Refused
from appliance.backends.upstream.link import Link
from appliance.dialects.openai.outgoing.answer import read_line
from appliance.protocol.base import JsonObject

# A probe queues behind the server's other work.
_SECONDS = 120.0
_QUESTION = {"role": "user", "content": "What is 17 times 23?"}
_TOOL = {"type": "function", "function": {"name": "probe", "parameters": {"type": "object"}}}


async def llama_server_embeds(link: Link, name: str) -> bool:
    """One that embeds finds that the input is missing. Any other does not get that far."""
    try:
        await link.fetch("/v1/embeddings", {"model": name}, seconds=_SECONDS)
    except Refused as refused:
        return refused.code == "invalid_request"
    return True


async def vllm_abilities(link: Link, name: str) -> set[str]:
    """They follow from the flags that it was started with. It costs a dozen tokens to ask."""

    async def ask(path: str, **fields: object) -> bytes | None:
        try:
            return await link.fetch(path, {"model": name, **fields}, seconds=_SECONDS)
        except Refused:
            return None

    chat = "/v1/chat/completions"
    picture = {"type": "image_url", "image_url": {"url": _picture()}}
    thinking: JsonObject = {"chat_template_kwargs": {"enable_thinking": True}, "temperature": 0}
    stream = await ask(chat, messages=[_QUESTION], max_tokens=8, stream=True, **thinking)
    pieces = filter(None, map(read_line, (stream or b"").split(b"\n")))
    found = {
        "chat": stream,
        "reasoning": any(piece.reasoning for piece in pieces),
        "tools": await ask(chat, messages=[_QUESTION], max_tokens=1, tools=[_TOOL]),
        "vision": await ask(chat, messages=[{"role": "user", "content": [picture]}], max_tokens=1),
        "completion": await ask("/v1/completions", prompt="One", max_tokens=1),
        "embeddings": await ask("/v1/embeddings", input="One"),
    }
    return {ability for ability, present in found.items() if present}


def _picture(side: int = 64) -> str:
    """A black PNG, large enough for every image encoder's patches."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes(side * (1 + 3 * side))))
    png = b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
