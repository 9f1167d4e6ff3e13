"""What Ollama says of itself and its models, read."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.json import Decoder

from appliance.dialects.openai.outgoing.pieces import Count, decoded
from appliance.protocol.base import JsonObject
from appliance.protocol.models import ModelCapabilities, Placement

_Time = Annotated[datetime, Meta(tz=True)]
# Ollama writes "for ever" as a date some centuries off.
_NEVER = datetime(2200, 1, 1, tzinfo=UTC)


class _Details(Struct):
    quantization_level: str = ""


class Entry(Struct):
    """Of `/api/tags` or of `/api/ps`."""

    name: str
    digest: str = ""
    size: Count = 0
    modified_at: _Time | None = None
    details: _Details = field(default_factory=_Details)
    remote_host: str = ""
    size_vram: Count = 0
    context_length: Count = 0
    expires_at: _Time | None = None


class _Entries(Struct):
    models: list[Entry] | None


class _Version(Struct):
    version: Annotated[str, Meta(pattern=r"^[0-9]{1,9}\.[0-9]{1,9}\.[0-9]{1,9}(?![0-9])")]


class _Shown(Struct):
    capabilities: list[str] = []
    model_info: dict[str, Any] | None = None
    parameters: str = ""


_ENTRIES, _VERSION, _SHOWN = Decoder(_Entries), Decoder(_Version), Decoder(_Shown)


def read_version(body: bytes) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", decoded(_VERSION, body).version)[:3]))


def read_entries(body: bytes) -> list[Entry]:
    return decoded(_ENTRIES, body).models or []


def read_shown(body: bytes) -> JsonObject:
    """Fields of `Model`. Its context length is known only if its Modelfile sets one."""
    shown = decoded(_SHOWN, body)
    info, can = shown.model_info or {}, shown.capabilities
    architecture = info.get("general.architecture")
    own_context = re.search(r"^num_ctx +([0-9]{1,9})$", shown.parameters, re.MULTILINE)

    def count(key: str) -> int | None:
        value = info.get(key)
        return value if type(value) is int and 0 < value < 2**53 else None

    return {
        "architecture": architecture if isinstance(architecture, str) else None,
        "parameters": count("general.parameter_count"),
        "context_length": own_context and int(own_context[1]),
        "trained_context_length": count(f"{architecture}.context_length"),
        "embedding_length": count(f"{architecture}.embedding_length"),
        "capabilities": ModelCapabilities(
            completion="completion" in can,
            chat="completion" in can,
            structured_output="completion" in can,
            tools="tools" in can,
            reasoning="thinking" in can,
            vision="vision" in can,
            infill="insert" in can,
            embeddings="embedding" in can,
        ),
    }


def stored_facts(entry: Entry) -> JsonObject:
    """Fields of `Model`, from an entry of `/api/tags`."""
    facts = {
        "size": entry.size,
        "digest": entry.digest if re.fullmatch("[0-9a-f]{64}", entry.digest) else None,
        "quantization": entry.details.quantization_level or None,
    }
    return facts | ({"modified_at": entry.modified_at} if entry.modified_at else {})


def running_facts(entry: Entry) -> JsonObject:
    """Fields of `Model`, from an entry of `/api/ps`."""
    return {
        "state": "loaded",
        "expires_at": entry.expires_at if entry.expires_at and entry.expires_at < _NEVER else None,
        "placement": Placement(
            device="GPU" if entry.size_vram else "CPU",
            memory=max(entry.size - entry.size_vram, 0),
            gpu_memory=entry.size_vram,
        ),
    }
