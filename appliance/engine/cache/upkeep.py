"""What the cache does while nothing runs: copying out, writing to disk, reading back."""

import time

from appliance.engine.cache.live import Cache
from appliance.engine.messages import Chunk, Saved

# A conversation that has rested this long goes to the disk. Its next turn would replace it.
_REST_SECONDS = 30
_MOST_PREFETCHED = 256 * 2**20
# A client often sends its next request at once, and work that can wait must not be in its way.
_QUIET_SECONDS = 0.1


class Upkeep:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._archive = cache.archive
        self._prefetch: list[str] = []
        self._done_at = time.monotonic()
        """When nothing was left to do. A client that never pauses holds work up only so long."""

    def open(self, entries: list[Saved]) -> None:
        """The latest conversations are the likeliest to go on, so they are read back unasked."""
        self._archive.open(entries)
        room = min(_MOST_PREFETCHED, self._cache.parking.budget // 2)
        for entry in reversed(entries):
            room -= entry.size
            if room >= 0:
                self._prefetch.append(entry.key)

    def receive(self, chunk: Chunk) -> None:
        snapshot = self._archive.receive(chunk)
        if snapshot and self._cache.parking.make_room(snapshot.size):
            self._cache.parking.snapshots.append(snapshot)

    def work(self) -> float | None:
        """Do one small thing. Returns the seconds until the next is due, or None for never."""
        cache, now = self._cache, time.monotonic()
        wait = cache.idle[-1].idle_since + _QUIET_SECONDS - now if cache.idle else 0
        if wait > 0 and now < self._done_at + _REST_SECONDS:
            return wait
        waits = []
        # Half of the slots are kept free or copied out, so a burst of requests waits for no copy.
        next_to_go = len(cache.idle) - cache.memory.slots // 2
        for place, slot in enumerate(cache.idle):
            if slot.parked is None:
                wait = 0 if place < next_to_go else slot.idle_since + _REST_SECONDS - now
                if wait > 0:
                    waits.append(wait)
                elif cache.park(slot):
                    return 0
        if self._archive.incoming or self._archive.outgoing:
            return None  # The gateway's next message ends the wait.
        parked = {snapshot.key for snapshot in cache.parking.snapshots}
        while self._prefetch:
            record = self._archive.records.get(self._prefetch.pop(0))
            if record and record.key not in parked:
                self._archive.fetch(record)
                return None
        for snapshot in filter(self._archive.lacks, cache.parking.snapshots):
            wait = snapshot.used_at + _REST_SECONDS - now
            if wait <= 0:
                self._archive.offer(snapshot)
                return None
            waits.append(wait)
        self._done_at = now
        return min(waits, default=None)

    def save_all(self) -> None:
        """The latest first, as the gateway may not have time for every one."""
        cache = self._cache
        for slot in reversed(cache.idle):
            if self._archive.wants(slot.contents) and (snapshot := cache.park(slot)):
                self._archive.offer(snapshot)
        for snapshot in sorted(cache.parking.snapshots, key=lambda each: -each.used_at):
            self._archive.offer(snapshot)
