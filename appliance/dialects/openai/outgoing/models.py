"""What a server says of its models, read: `/v1/models`, and llama-server's `/props`."""

import re

from msgspec import Struct, field
from msgspec.json import Decoder

from appliance.dialects.openai.outgoing.pieces import Count, decoded
from appliance.protocol.base import JsonObject

_REASONS = re.compile(r"<think>|\[THINK]|enable_thinking|reasoning_content|<\|channel")


class _Meta(Struct):
    n_ctx: Count | None = None
    size: Count = 0
    n_params: Count | None = None
    n_ctx_train: Count | None = None
    n_embd: Count | None = None
    ftype: str | None = None


class _Status(Struct):
    value: str = ""


class Entry(Struct):
    id: str
    owned_by: str | None = None
    # vLLM adds these. An adapter has no length of its own, and names its base.
    max_model_len: Count | None = None
    parent: str | None = None
    # llama-server adds these, and `status` only when it loads models on demand.
    aliases: list[str] | None = None
    meta: _Meta | None = None
    status: _Status | str | None = None

    @property
    def residence(self) -> str | None:
        return self.status.value if isinstance(self.status, _Status) else None


class _Entries(Struct):
    data: list[Entry]


class _Defaults(Struct):
    n_ctx: Count = 0


class Props(Struct):
    default_generation_settings: _Defaults = field(default_factory=_Defaults)
    modalities: dict[str, object] = {}
    chat_template: str = ""
    chat_template_caps: dict[str, object] = {}

    @property
    def context_length(self) -> int | None:
        """Of one slot, which is all that a request can have."""
        return self.default_generation_settings.n_ctx or None

    @property
    def abilities(self) -> set[str]:
        found = {
            "tools": self.chat_template_caps.get("supports_tools"),
            "vision": self.modalities.get("vision"),
            # It does not say, and tells reasoning from the answer by the same marks.
            "reasoning": _REASONS.search(self.chat_template),
        }
        return {name for name, present in found.items() if present}


_ENTRIES, _PROPS = Decoder(_Entries), Decoder(Props)


def read_entries(body: bytes) -> list[Entry]:
    return decoded(_ENTRIES, body).data


def read_props(body: bytes) -> Props:
    return decoded(_PROPS, body)


def file_facts(entry: Entry) -> JsonObject:
    """Fields of `Model`."""
    if entry.meta is None:
        return {}
    return {
        "size": entry.meta.size,
        "parameters": entry.meta.n_params,
        "trained_context_length": entry.meta.n_ctx_train,
        "embedding_length": entry.meta.n_embd,
        "quantization": entry.meta.ftype,
    }
