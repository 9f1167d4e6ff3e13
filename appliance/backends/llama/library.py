"""The local models as they are now: watches the folders, and has what is new inspected."""

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from appliance.backends.llama.entries import Entry, with_projectors
from appliance.backends.llama.inspector import Case, Inspector
from appliance.config import Settings
from appliance.engine.inspect.messages import Facts
from appliance.models.pulled import PulledModels, volume_problem
from appliance.models.volume import File, Found, scan

_POLL_SECONDS = 2
_REST_FACTOR = 300  # A large or slow folder is looked at more rarely, to keep an idle box idle.
_CHECK_SECONDS = 2
_CHECK_THREADS = 32


@dataclass(frozen=True)
class _Sighting:
    found: Found
    case: Case


@dataclass(frozen=True)
class _Check:
    changed: asyncio.Future[bool]
    deadline: float


class Library:
    def __init__(self, settings: Settings, on_change: Callable[[], None]) -> None:
        self._settings = settings
        self._on_change = on_change
        self.inspector = Inspector(settings.state_dir / "inspections.json", self._rebuild)
        self.entries: Mapping[str, Entry] = {}
        """By id. A file that has changed keeps its old entry until it has been inspected."""
        self._sightings: list[_Sighting] = []
        self._pending: list[_Sighting] = []
        self._checks: dict[str, _Check] = {}
        # Not the loop's own threads, which a hung mount would use up.
        self._checkers = ThreadPoolExecutor(_CHECK_THREADS)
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

    def is_pending(self, name: str) -> bool:
        """Whether this names a file that has been seen and not inspected."""
        wanted = name.strip().lower().removesuffix(":latest")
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
        """Files that do not answer, as on a hung network mount, count as unchanged."""
        check = self._checks.get(entry.id)
        if not check or check.changed.done():
            changed = asyncio.get_running_loop().run_in_executor(
                self._checkers, lambda: any(File.at(file.path) != file for file in entry.files)
            )
            check = self._checks[entry.id] = _Check(changed, time.monotonic() + _CHECK_SECONDS)
        await asyncio.wait([check.changed], timeout=check.deadline - time.monotonic())
        return check.changed.done() and check.changed.result()

    async def _watch(self) -> None:
        while True:
            self._wanted.clear()
            scanned, self._next_scan = self._next_scan, asyncio.Event()
            async with self._changing:
                began = time.monotonic()
                sightings = await asyncio.to_thread(self._scan)
            rest = max(_POLL_SECONDS, min(60, _REST_FACTOR * (time.monotonic() - began)))
            if sightings != self._sightings:
                self._sightings = sightings
                self.inspector.follow([seen.case for seen in sightings if not seen.found.fault])
                self._rebuild()
            scanned.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), rest)

    def _scan(self) -> list[_Sighting]:
        sightings = []
        for found in scan(self._settings.models_dir, self._settings.extra_model_dirs):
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
