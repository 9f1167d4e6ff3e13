"""What crosses the pipe between the gateway and a worker: MessagePack behind its length."""

import struct
from datetime import datetime
from typing import Literal, Self

import msgspec

from appliance.protocol.errors import Problem

LENGTH = struct.Struct("<I")
CHUNK_BYTES = 2**20
"""Saved conversations cross in pieces, so that tokens pass between them."""


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


class Message(msgspec.Struct, tag=True):
    pass


class Gpu(msgspec.Struct):
    name: str
    free: int
    total: int
    integrated: bool
    """Its memory is the machine's main memory."""


class Saved(msgspec.Struct):
    """A conversation in the disk cache."""

    key: str
    owner: str
    size: int
    description: bytes
    """Only the worker reads it."""


class Load(Message):
    """The first message to a model's worker, answered by `Loaded` or `Failed`."""

    files: list[str]
    """The GGUF file, or all of its parts in order."""
    context: int
    """The most tokens wanted. The worker takes fewer if they do not fit in `memory`."""
    memory: int
    """Bytes of main memory for the whole worker. What the model leaves holds idle conversations."""
    embeddings: bool = False
    projector: str | None = None
    template: str | None = None
    """The chat template's source, or None for the file's own."""
    kv_type: Literal["f16", "q8_0", "q4_0"] = "f16"
    device: Literal["auto", "cpu", "gpu"] = "auto"
    threads: int | None = None


class Generate(Message):
    """Answered by `Output`s, the last with an `ending`, or at any point by `Failed`."""

    job: int
    owner: str
    request: bytes
    """A `ResponseRequest` as JSON."""
    created_at: datetime
    resume: bytes
    repeatable: bool = False


class Embed(Message):
    """Answered by `Embedded` or `Failed`."""

    job: int
    owner: str
    texts: list[str]
    dimensions: int | None
    truncate: bool


class Cancel(Message):
    job: int


class Forget(Message):
    owner: str


class Ping(Message):
    """Sent back between two steps."""

    job: int


class Stop(Message):
    """The worker offers what is not saved yet, and sends this back."""

    job: int


class Catalog(Message):
    """What the disk cache holds for this model, oldest first. Without it nothing is offered."""

    entries: list[Saved]


class Read(Message):
    """Asks for the next `Chunk` of an offer."""

    key: str


class Chunk(Message):
    key: str
    data: bytes
    """Empty if no more can be had."""


class Settled(Message):
    """The offer is on the disk now, or never will be."""

    key: str
    stored: bool
    dropped: list[str]
    """The keys of those that made room for it."""


class Loaded(Message):
    context: int
    device: str
    layers: int
    gpu_layers: int
    memory: int
    gpu_memory: int
    threads: int
    protections: list[str]
    cache_format: str
    """Stands for all that a saved conversation depends on: the files, the build, the cache type."""


class Ending(msgspec.Struct):
    stop_reason: Literal["stop", "length", "tool_calls"]
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int


class Output(Message):
    job: int
    deltas: bytes = b"[]"
    """A list of `Delta`s as JSON."""
    record: bytes = b""
    ending: Ending | None = None


class Embedded(Message):
    job: int
    vectors: list[bytes]
    input_tokens: int


class Failed(Message):
    code: str
    detail: str
    param: str | None = None
    job: int = 0

    @classmethod
    def of(cls, problem: Problem, job: int = 0) -> Self:
        return cls(problem.code, problem.detail, problem.param, job)

    def problem(self) -> Problem:
        return Problem(self.code, self.detail, param=self.param)


class Offer(Message):
    """A conversation for the disk cache. The gateway `Read`s it at its own pace."""

    entry: Saved
    replaces: list[str]
    rested: float
    """Seconds since its last use, which is where its age starts."""


class Fetch(Message):
    """Asks for the `Chunk`s of a saved conversation."""

    key: str


class Devices(Message):
    """All that `engine.devices` sends."""

    gpus: list[Gpu]
    fault: str
    """If there is no GPU, why, and what to do about it."""
    threads: int
    protections: list[str]


ToWorker = Generate | Embed | Cancel | Forget | Ping | Stop | Catalog | Read | Chunk | Settled
FromWorker = Output | Embedded | Failed | Ping | Stop | Offer | Fetch | Chunk
