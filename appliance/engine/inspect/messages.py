"""What the gateway asks of the inspecting worker, and the answers. Nothing heavy is imported."""

from typing import Literal

from msgspec import Struct

from appliance.engine.messages import Message


class Subject(Struct, frozen=True):
    files: tuple[str, ...]
    """One GGUF file, or all of its parts in order."""
    template: str | None
    """The owner's chat template, which decides the capabilities instead of the file's."""
    context: int | None
    kv_type: Literal["f16", "q8_0", "q4_0"]
    with_digests: bool = False


class Inspect(Message):
    """Answered by one `Facts` for each subject, in order."""

    subjects: list[Subject]


class Hash(Message):
    """Answered by `Hashed`, with whatever processor time is spare."""

    file: str


class Hashed(Struct):
    digest: str | None
    """None for a file that could not be read."""


class Facts(Struct, frozen=True, omit_defaults=True):
    fault: str | None = None
    projector: bool = False
    architecture: str | None = None
    name: str | None = None
    parameters: int | None = None
    quantization: str | None = None
    trained_context: int = 0
    width: int = 0
    """The length of a model's embeddings, or of those that a projector makes."""
    capabilities: frozenset[str] = frozenset()
    """Names of fields of `ModelCapabilities`."""
    context: int = 0
    """The tokens that it gets if memory allows."""
    memory: int = 0
    """With `memory_per_token`, a line through what a worker takes at 256 tokens and at that.

    For a projector, what decoding an image takes.
    """
    memory_per_token: int = 0
    digests: tuple[str | None, ...] = ()
