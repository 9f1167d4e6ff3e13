"""Carries conversations between one worker and the disk cache, a chunk at a time."""

import asyncio
import logging
import time
from collections.abc import Coroutine

from appliance.backends.llama.disk_cache import DiskCache
from appliance.backends.llama.process import Process
from appliance.engine.messages import Catalog, Chunk, Fetch, Offer, Read, Saved, Settled

log = logging.getLogger(__name__)


class Spill:
    def __init__(self, process: Process, disk: DiskCache, cache_format: str) -> None:
        self._process = process
        self._disk = disk
        self._format = cache_format
        self._stored: dict[str, Saved] = {}
        self._offered: dict[str, Saved] = {}
        self._chunks: asyncio.Queue[bytes] = asyncio.Queue(1)
        self._writing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def announce(self) -> None:
        if self._disk.limit:
            entries = await asyncio.to_thread(self._disk.entries, self._format)
            self._stored = {entry.key: entry for entry in entries}
            self._process.send(Catalog(entries))

    def handle(self, message: Offer | Fetch | Chunk) -> None:
        match message:
            case Offer(entry=entry):
                self._offered[entry.key] = entry
                self._begin(self._store(message))
            case Fetch(key=key):
                self._begin(self._fetch(key))
            case Chunk(data=data):
                self._chunks.put_nowait(data)

    def withdraw(self, owner: str) -> None:
        """Afterwards, nothing that the worker has offered for this device will reach the disk."""
        self._offered = {key: e for key, e in self._offered.items() if e.owner != owner}
        self._stored = {key: e for key, e in self._stored.items() if e.owner != owner}

    async def finish(self) -> None:
        await asyncio.gather(*self._tasks)

    def abandon(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _begin(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _store(self, offer: Offer) -> None:
        entry, used_at = offer.entry, time.time() - offer.rested
        async with self._writing:
            try:
                if await self._write(entry, used_at):
                    self._stored[entry.key] = entry
                for key in offer.replaces:
                    if old := self._stored.pop(key, None):
                        await asyncio.to_thread(self._disk.remove, self._format, old)
            except OSError as error:
                log.info("A conversation was left out of the prompt cache: %s", error)
            dropped = await asyncio.to_thread(
                self._disk.missing, self._format, list(self._stored.values())
            )
        self._offered.pop(entry.key, None)
        for key in dropped:
            self._stored.pop(key, None)
        self._process.send(Settled(entry.key, entry.key in self._stored, dropped))

    async def _write(self, entry: Saved, used_at: float) -> bool:
        draft = await asyncio.to_thread(self._disk.create, self._format, entry)
        try:
            missing = entry.size
            while entry.key in self._offered:
                if missing <= 0:
                    draft.publish(used_at)  # Not in a thread: no withdrawal may come between.
                    return True
                self._process.send(Read(entry.key))
                if not (data := await self._chunks.get()):
                    break
                await asyncio.to_thread(draft.append, data)
                missing -= len(data)
            return False
        finally:
            draft.discard()

    async def _fetch(self, key: str) -> None:
        if entry := self._stored.get(key):
            chunks = self._disk.read(self._format, entry)
            while data := await asyncio.to_thread(next, chunks, b""):
                self._process.send(Chunk(key, data))
                await self._process.drain()
        self._process.send(Chunk(key, b""))
