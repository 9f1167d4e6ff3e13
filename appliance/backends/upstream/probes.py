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


class Probe:
    """Tries one model."""

    def __init__(self, link: Link, name: str) -> None:
        self.doubtful = False
        """A try failed with a fault of the server's, which may pass, and not with a refusal."""
        self._link = link
        self._name = name

    async def ask(self, path: str, **fields: object) -> bytes | Refused:
        try:
            return await self._link.fetch(path, {"model": self._name, **fields}, seconds=_SECONDS)
        except Refused as refused:
            self.doubtful |= refused.status >= 500
            return refused


async def llama_server_embeds(probe: Probe) -> bool:
    """One that embeds finds that the input is missing. Any other does not get that far."""
    reply = await probe.ask("/v1/embeddings")
    return isinstance(reply, bytes) or reply.code == "invalid_request"


async def vllm_abilities(probe: Probe) -> set[str]:
    """They follow from the flags that it was started with. It costs a dozen tokens to ask."""

    async def ask(path: str, **fields: object) -> bytes:
        reply = await probe.ask(path, **fields)
        return reply if isinstance(reply, bytes) else b""

    chat = "/v1/chat/completions"
    picture = {"type": "image_url", "image_url": {"url": _picture()}}
    thinking: JsonObject = {"chat_template_kwargs": {"enable_thinking": True}, "temperature": 0}
    stream = await ask(chat, messages=[_QUESTION], max_tokens=8, stream=True, **thinking)
    pieces = list(filter(None, map(read_line, stream.split(b"\n"))))
    probe.doubtful |= any(piece.failed for piece in pieces)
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
