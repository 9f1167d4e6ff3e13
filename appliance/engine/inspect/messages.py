"""What the gateway asks of the inspecting worker, and the answers. Nothing heavy is imported."""

from msgspec import Struct

from appliance.engine.messages import Message


class Subject(Struct, frozen=True):
    files: tuple[str, ...]
    """One GGUF file, or all of its parts in order."""
    template: str | None = None
    """The owner's chat template, which decides the capabilities instead of the file's."""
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
    context: int = 0
    width: int = 0
    """The length of a model's embeddings, or of those that a projector makes."""
    capabilities: frozenset[str] = frozenset()
    """Names of fields of `ModelCapabilities`."""
    cache_values: int = 0
    """How many numbers the KV cache holds for each token."""
    working_bytes: int = 0
    """An estimate of the buffers that a step needs beside the weights and the KV cache."""
    working_bytes_per_token: int = 0
    """The same, as far as it grows with the context: an embedder reads a text in one step."""
    digests: tuple[str | None, ...] = ()
