"""The worker's view of the disk cache. The gateway holds the files and the key."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import msgspec

from appliance.engine.cache.contents import Contents
from appliance.engine.cache.memory import State
from appliance.engine.cache.parking import Snapshot
from appliance.engine.messages import CHUNK_BYTES, Chunk, Fetch, Message, Offer, Saved

_FEWEST_TOKENS = 64
_ON_DISK = memoryview(b"")


class _Description(msgspec.Struct):
    """The data is the checkpoints, the logits and the state, in that order."""

    tokens: list[int]
    prompt_length: int
    floor: int
    checkpoints: dict[int, int]
    logits: int


class Record:
    """A conversation on disk. Its contents name their checkpoints and logits but hold none."""

    def __init__(self, entry: Saved) -> None:
        self.key = entry.key
        self.size = entry.size
        self._described = described = msgspec.msgpack.decode(entry.description, type=_Description)
        self.floor = described.floor
        self.contents = Contents(
            entry.owner,
            described.tokens,
            described.prompt_length,
            persistent=True,
            checkpoints=dict.fromkeys(described.checkpoints, _ON_DISK),
            logits=_ON_DISK if described.logits else None,
        )

    def snapshot(self, data: State) -> Snapshot:
        # Copies, because a later turn keeps a checkpoint and must not keep all of `data` with it.
        parts = []
        for size in (*self._described.checkpoints.values(), self._described.logits):
            parts.append(memoryview(bytearray(data[:size])))
            data = data[size:]
        logits = parts.pop()
        checkpoints = dict(zip(self._described.checkpoints, parts, strict=True))
        contents = replace(self.contents, checkpoints=checkpoints, logits=logits or None)
        return Snapshot(contents, self.floor, data, self.key, offered=True)


@dataclass
class _Outgoing:
    record: Record
    chunks: Iterator[State]


class Archive:
    def __init__(self, send: Callable[[Message], None]) -> None:
        self.records: dict[str, Record] = {}
        self.incoming: dict[str, bytearray] = {}
        self.outgoing: dict[str, _Outgoing] = {}
        self._send = send
        self._enabled = False

    def open(self, entries: list[Saved]) -> None:
        self._enabled = True
        self.records = {entry.key: Record(entry) for entry in entries}

    def wants(self, contents: Contents) -> bool:
        return self._enabled and contents.persistent and len(contents.tokens) >= _FEWEST_TOKENS

    def lacks(self, snapshot: Snapshot) -> bool:
        return self.wants(snapshot.contents) and not snapshot.offered

    def offer(self, snapshot: Snapshot) -> None:
        if not self.lacks(snapshot):
            return
        snapshot.offered = True
        contents = snapshot.contents
        logits = contents.logits or _ON_DISK
        sizes = {length: len(state) for length, state in contents.checkpoints.items()}
        description = msgspec.msgpack.encode(
            _Description(
                contents.tokens, contents.prompt_length, snapshot.floor, sizes, len(logits)
            )
        )
        entry = Saved(snapshot.key, contents.owner, snapshot.size, description)
        chunks = (
            part[start : start + CHUNK_BYTES]
            for part in (*contents.checkpoints.values(), logits, snapshot.state)
            for start in range(0, len(part), CHUNK_BYTES)
        )
        self.outgoing[entry.key] = _Outgoing(Record(entry), chunks)
        replaced = [key for key, old in self.records.items() if contents.supersedes(old.contents)]
        for key in replaced:
            del self.records[key]
        self._send(Offer(entry, replaced, time.monotonic() - snapshot.used_at))

    def read(self, key: str) -> None:
        outgoing = self.outgoing.get(key)
        self._send(Chunk(key, bytes(next(outgoing.chunks, b"")) if outgoing else b""))

    def settle(self, key: str, stored: bool, dropped: list[str]) -> None:
        outgoing = self.outgoing.pop(key, None)
        if outgoing and stored:
            self.records[key] = outgoing.record
        for gone in dropped:
            self.records.pop(gone, None)

    def fetch(self, record: Record) -> None:
        if record.key not in self.incoming:
            self.incoming[record.key] = bytearray()
            self._send(Fetch(record.key))

    def receive(self, chunk: Chunk) -> Snapshot | None:
        """The conversation, once all of it has come."""
        if chunk.data:
            self.incoming[chunk.key] += chunk.data
            return None
        data = self.incoming.pop(chunk.key)
        record = self.records.get(chunk.key)
        if record and len(data) == record.size:
            return record.snapshot(memoryview(data))
        self.records.pop(chunk.key, None)
        return None

    def forget(self, owner: str) -> None:
        self.records = {k: r for k, r in self.records.items() if r.contents.owner != owner}
        self.outgoing = {k: o for k, o in self.outgoing.items() if o.record.contents.owner != owner}
