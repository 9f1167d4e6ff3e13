"""The catalog as Ollama shows it, and a pull's progress."""

import re
from collections.abc import Iterable
from hashlib import sha256
from typing import Self

from pydantic import Field, model_validator

from appliance.dialects.fields import Fields
from appliance.dialects.framing import line
from appliance.dialects.ollama.answer import LineStream
from appliance.dialects.results import why_unfinished
from appliance.protocol.base import Bool, JsonObject
from appliance.protocol.events import Event, PullEnded, PullProgress
from appliance.protocol.models import Model, Placement

# Clients show a date this far off as "forever".
_NEVER = "2200-01-01T00:00:00Z"
_STATUS_BY_STAGE = {
    "resolving": "pulling manifest",
    "verifying": "verifying sha256 digest",
    "converting": "converting model",
}
SUCCESS = {"status": "success"}


class ModelBody(Fields):
    model: str = Field(default="", max_length=512)
    name: str = Field(default="", max_length=512)
    """The older spelling. Clients written in Go send both, one of them empty."""

    @model_validator(mode="after")
    def _either(self) -> Self:
        self.model = self.model or self.name
        if not self.model:
            raise ValueError("model: name a model")
        return self


class ShowBody(ModelBody):
    IGNORED = frozenset({"all_manifests", "options", "runner", "system", "template", "verbose"})


class PullBody(ModelBody):
    IGNORED = frozenset({"insecure", "password", "runner", "username"})

    stream: Bool = True


def tag_list(models: Iterable[Model]) -> JsonObject:
    entries = [
        _entry(model) | _facts(model) | {"name": name, "model": name}
        for model in models
        for name in (model.id, *_other_names(model))
    ]
    return {"models": entries}


def running_list(models: Iterable[Model]) -> JsonObject:
    return {"models": [_running(model) for model in models if model.state == "loaded"]}


def shown(model: Model) -> JsonObject:
    architecture = _architecture(model)
    info = {
        "general.architecture": architecture,
        "general.basename": model.name or model.id,
        "general.parameter_count": model.parameters,
        # Editors size their prompts by this, so it is what a request may use, not what was trained.
        f"{architecture}.context_length": model.context_length,
        f"{architecture}.embedding_length": model.embedding_length,
    }
    return _facts(model) | {
        "details": _details(model),
        "model_info": {key: value for key, value in info.items() if value is not None},
        "modelfile": "",
        "parameters": "",
        "template": "",
    }


class PullStream(LineStream):
    def __init__(self, body: PullBody) -> None:
        # Clients draw a bar for each digest. The file's own is not known until it is here.
        self._digest = _stand_in_digest(body.model)

    def encode(self, event: Event) -> bytes:
        match event:
            case PullProgress(stage="downloading"):
                progress = {"completed": event.completed, "total": event.total}
                status = f"pulling {self._digest[:12]}"
                return line({"status": status, "digest": f"sha256:{self._digest}", **progress})
            case PullProgress():
                return line({"status": _STATUS_BY_STAGE[event.stage]})
            case PullEnded(type="pull.completed"):
                return line(SUCCESS)
            case PullEnded():
                return self.fail(why_unfinished(event.error))
        return b""


def _other_names(model: Model) -> list[str]:
    """Clients look in the list for the name that they pulled or were given, as Ollama spells it.

    Other spellings of the id are left out, or a menu would show each model several times.
    """
    own_tags = {"", "latest", model.id.partition(":")[2], (model.quantization or "").lower()}
    names = (
        alias if ":" in alias else f"{alias}:latest"
        for alias in model.aliases
        if _stem(alias) != _stem(model.id)
        or alias.partition(":")[2].lower() not in own_tags
        or alias.startswith("hf.co/")
    )
    return list(dict.fromkeys(names))


def _stem(name: str) -> str:
    return re.sub(r"^.*/|([-_.]gguf)?(:.*)?$", "", name.lower())


def _stand_in_digest(name: str) -> str:
    return sha256(name.encode()).hexdigest()


def _architecture(model: Model) -> str:
    return model.architecture or "unknown"


def _entry(model: Model) -> JsonObject:
    return {
        "name": model.id,
        "model": model.id,
        "size": model.size,
        # The `ollama` command cuts twelve characters from it without looking.
        "digest": model.digest or _stand_in_digest(model.id),
        "details": _details(model),
    }


def _facts(model: Model) -> JsonObject:
    can = model.capabilities
    capabilities = {
        "completion": can.chat or can.completion,
        "tools": can.tools,
        "insert": can.infill,
        "vision": can.vision,
        "thinking": can.reasoning,
        "embedding": can.embeddings,
    }
    return {
        "modified_at": model.modified_at.isoformat(),
        "capabilities": [name for name, present in capabilities.items() if present],
    }


def _running(model: Model) -> JsonObject:
    placement = model.placement or Placement()
    return _entry(model) | {
        "size": placement.memory + placement.gpu_memory or model.size,
        "size_vram": placement.gpu_memory,
        "context_length": model.context_length or 0,
        "expires_at": model.expires_at.isoformat() if model.expires_at else _NEVER,
    }


def _details(model: Model) -> JsonObject:
    return {
        "parent_model": "",
        "format": "gguf" if model.quantization else "",
        "family": _architecture(model),
        "families": [_architecture(model)],
        "parameter_size": _parameter_size(model.parameters) if model.parameters else "",
        "quantization_level": model.quantization or "",
    }


def _parameter_size(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
