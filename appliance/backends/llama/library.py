"""The local models as they are now: watches the folders, and has what is new inspected."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from appliance.backends.llama.checks import Checks
from appliance.backends.llama.entries import Entry, with_projectors
from appliance.backends.llama.inspector import Case, Inspector
from appliance.config import Settings
from appliance.engine.inspect.messages import Facts
from appliance.models.names import without_latest
from appliance.models.pulled import PulledModels, volume_problem
from appliance.models.volume import File, Found, merged, walk

log = logging.getLogger(__name__)

_POLL_SECONDS = 2
_REST_FACTOR = 300  # A large or slow folder is looked at more rarely, to keep an idle box idle.
_WAKING_SECONDS = 50  # For a network disk that sleeps when the service starts.


@dataclass(frozen=True)
class _Sighting:
    found: Found
    case: Case


class Library:
    def __init__(self, settings: Settings, on_change: Callable[[], None]) -> None:
        self._settings = settings
        self._on_change = on_change
        self.inspector = Inspector(settings.state_dir / "inspections.json", self._rebuild)
        self.entries: Mapping[str, Entry] = {}
        """By id. A file that has changed keeps its old entry until it has been inspected."""
        self._sightings: list[_Sighting] = []
        self._pending: list[_Sighting] = []
        self._file_checks: Checks[bool] = Checks()
        self._folder_checks: Checks[None] = Checks()
        self._extra: dict[Path, list[Found]] = {root: [] for root in settings.extra_model_dirs}
        """What each extra folder held when it last answered."""
        self._answered: set[Path] = set()
        self._unheard = set(self._extra)
        """The extra folders that no scan has included yet."""
        self._awake_by = time.monotonic() + _WAKING_SECONDS
        self._unreadable: set[Path] = set()
        self._changing = asyncio.Lock()
        self._wanted, self._next_scan, self._rebuilt = (asyncio.Event() for _ in range(3))

    async def run(self, *, inspect: bool) -> None:
        async with asyncio.TaskGroup() as group:
            if inspect:
                await asyncio.to_thread(self.inspector.restore)
                group.create_task(self.inspector.run())
            group.create_task(self._watch())

    async def look(self) -> None:
        """Returns after a scan that began after the call."""
        self._wanted.set()
        await self._next_scan.wait()

    async def settle(self, concerns: Callable[[Found], bool] = lambda found: True) -> None:
        """Look, and wait until what was seen of these files has been inspected."""
        await self.look()
        awaited = {seen.case.key for seen in self._pending if concerns(seen.found)}
        while any(seen.case.key in awaited for seen in self._pending):
            await self._rebuilt.wait()

    async def current(self, model: str) -> Entry | None:
        """The entry for the files as they are at this moment."""
        entry = self.entries.get(model)
        if entry and await self._has_changed(entry):
            await self.settle(lambda found: found.folder == entry.found.folder)
        return self.entries.get(model)

    async def entry_in(self, folder: Path) -> Entry | None:
        """The pulled model in a folder."""
        await self.settle(lambda found: found.folder == folder)
        pulled = (entry for entry in self.entries.values() if entry.found.receipt)
        return next((entry for entry in pulled if entry.found.folder == folder), None)

    @property
    def is_incomplete(self) -> bool:
        """Whether an extra folder has yet to answer for the first time, and still may."""
        return bool(self._unheard) and time.monotonic() < self._awake_by

    def is_pending(self, name: str) -> bool:
        """Whether this names a file that has been seen and not inspected."""
        wanted = without_latest(name).lower()
        return any(
            wanted == known.lower()
            for seen in self._pending
            for known in (*seen.found.names, *seen.case.settings.aliases)
        )

    async def change(self, change: Callable[[], None]) -> None:
        """Write to the volume. No scan sees the change half done, and a cancel waits for it."""
        async with self._changing:
            work = asyncio.ensure_future(asyncio.to_thread(change))
            try:
                await asyncio.shield(work)
            except OSError as error:
                raise volume_problem(error, self._settings.models_dir) from None
            finally:
                await asyncio.wait([work])

    async def delete(self, entry: Entry) -> None:
        def remove() -> None:
            if entry.found.receipt:
                PulledModels(self._settings.models_dir).remove(entry.found.folder)
            for file in set(entry.files) - shared:
                file.path.unlink(missing_ok=True)

        shared = {f for other in self.entries.values() if other.id != entry.id for f in other.files}
        await self.change(remove)
        await self.look()

    async def _has_changed(self, entry: Entry) -> bool:
        """Files that do not answer count as unchanged."""
        changed = await self._file_checks.run(
            entry.id, lambda: any(File.at(file.path) != file for file in entry.files)
        )
        return changed.done() and changed.result()

    async def _watch(self) -> None:
        while True:
            self._wanted.clear()
            scanned, self._next_scan = self._next_scan, asyncio.Event()
            async with self._changing:
                began = time.monotonic()
                await asyncio.gather(*map(self._look_at_extra, self._extra))
                heard = set(self._answered)
                sightings = await asyncio.to_thread(self._scan)
            rest = max(_POLL_SECONDS, min(60, _REST_FACTOR * (time.monotonic() - began)))
            if sightings != self._sightings:
                self._sightings = sightings
                self.inspector.follow([seen.case for seen in sightings if not seen.found.fault])
                self._rebuild()
            self._unheard -= heard
            scanned.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(rest):
                    await self._wanted.wait()

    async def _look_at_extra(self, root: Path) -> None:
        """One that is late keeps its list for now, and holds up neither the others nor a pull."""
        loop = asyncio.get_running_loop()
        waiting = True

        def look() -> None:
            earlier, self._extra[root] = self._extra[root], self._walk(root)
            self._answered.add(root)
            if not waiting and self._extra[root] != earlier:
                loop.call_soon_threadsafe(self._wanted.set)

        await self._folder_checks.run(root, look)
        waiting = False

    def _walk(self, root: Path) -> list[Found]:
        if os.access(root, os.R_OK | os.X_OK):
            self._unreadable.discard(root)
        elif root not in self._unreadable:
            self._unreadable.add(root)
            log.warning(
                f"The model folder {root} is missing, or uid {os.getuid()} may not read it. "
                "In Podman, mount it with :U, and with :Z under SELinux."
            )
        return list(walk(root, self._settings.extra_model_dirs))

    def _scan(self) -> list[_Sighting]:
        sightings = []
        for found in merged([self._walk(self._settings.models_dir), *self._extra.values()]):
            settings, template = self._settings.for_model(found.names), None
            if path := settings.template_file:
                try:
                    template = path.read_text(encoding="utf-8-sig")
                except (OSError, UnicodeError) as error:
                    cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
                    found = replace(found, fault=f"Cannot read its template_file, {path}: {cause}.")
            sightings.append(_Sighting(found, Case(found.files, template, settings)))
        return sightings

    def _rebuild(self) -> None:
        earlier = {
            entry.found.files[0].path: replace(entry, projector=None)
            for model in self.entries.values()
            for entry in (model, model.projector)
            if entry
        }
        entries, self._pending = [], []
        for seen in self._sightings:
            found = seen.found
            if facts := Facts(found.fault) if found.fault else self.inspector.facts(seen.case):
                digest = self.inspector.digest(found.files)
                entries.append(Entry(found, facts, seen.case.settings, seen.case.template, digest))
                continue
            self._pending.append(seen)
            if (entry := earlier.get(found.files[0].path)) and entry.id == found.id:
                entries.append(entry)
        self.entries = {entry.id: entry for entry in with_projectors(entries)}
        self._on_change()
        self._rebuilt.set()
        self._rebuilt = asyncio.Event()
