"""The catalog's entries."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from appliance.protocol.base import Output


class ModelCapabilities(Output):
    completion: bool = False
    """Continues a raw prompt."""
    chat: bool = False
    tools: bool = False
    reasoning: bool = False
    structured_output: bool = False
    vision: bool = False
    infill: bool = False
    embeddings: bool = False


class Placement(Output):
    """Where a loaded model runs."""

    device: str = "CPU"
    layers: int = 0
    gpu_layers: int = 0
    memory: int = 0
    """Bytes of main memory."""
    gpu_memory: int = 0


class Model(Output):
    id: str
    aliases: list[str] = []
    state: Literal["available", "loading", "loaded", "unavailable", "faulty"] = "available"
    fault: str | None = None
    """Why the model is unavailable or faulty."""
    backend: str
    size: int = 0
    """Bytes on disk, or 0 if unknown."""
    digest: str | None = None
    """SHA-256, in hexadecimal."""
    modified_at: datetime
    architecture: str | None = None
    name: str | None = None
    parameters: int | None = None
    quantization: str | None = None
    context_length: int | None = None
    """The tokens that a request may use: what the model got, or will get when it is loaded."""
    trained_context_length: int | None = None
    embedding_length: int | None = None
    capabilities: ModelCapabilities = Field(default_factory=ModelCapabilities)
    placement: Placement | None = None
    pinned: bool = False
    expires_at: datetime | None = None
    """When an idle model will be unloaded."""


class ModelList(Output):
    data: list[Model]
