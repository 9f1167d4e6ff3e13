"""Has workers inspect and hash model files, and keeps what they find across restarts."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec.msgpack import Decoder
from msgspec.structs import replace

from appliance import __version__
from appliance.backends.llama.one_shot import one_shot
from appliance.config.models import ModelSettings
from appliance.engine.inspect.messages import Facts, Hash, Hashed, Inspect, Subject
from appliance.files import write_durably
from appliance.models.volume import File
from appliance.protocol.errors import Problem

log = logging.getLogger(__name__)

_WORKER = "appliance.engine.inspect"
_BATCH = 8  # Small, so that a new file does not wait behind a whole library.
_HASHED_AT_ONCE = 256 * 2**20  # Takes a fraction of a second. Larger files are hashed later.
_PATIENCE_SECONDS = 120
_FIRST_RETRY_SECONDS = 15


@dataclass(frozen=True)
class Case:
    files: tuple[File, ...]
    template: str | None
    settings: ModelSettings

    @cached_property
    def key(self) -> str:
        stamps = [file.stamp for file in self.files]
        parts = stamps, self.template, self.settings.context, self.settings.kv_type
        return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]

    def subject(self, *, with_digests: bool) -> Subject:
        paths, settings = tuple(str(file.path) for file in self.files), self.settings
        return Subject(paths, self.template, settings.context, settings.kv_type, with_digests)


class _Findings(msgspec.Struct):
    software: str = ""
    facts: dict[str, Facts] = {}
    digests: dict[str, str] = {}
    """By a file's stamp."""


class Inspector:
    def __init__(self, cache_file: Path, on_finding: Callable[[], None]) -> None:
        self._cache_file = cache_file
        self._on_finding = on_finding
        self._findings = _Findings()
        self._failures: dict[str, Facts] = {}
        """Not kept, and tried again ever more rarely: the cause may be the machine."""
        self._pauses: dict[str, int] = {}
        self._unhashable: set[str] = set()
        self._cases: Sequence[Case] = ()
        self._to_inspect, self._to_hash, self._to_save = (asyncio.Event() for _ in range(3))

    def restore(self) -> None:
        with suppress(OSError, ValueError):
            self._findings = msgspec.json.decode(self._cache_file.read_bytes(), type=_Findings)
        # A newer engine may load what an older one refused.
        software = f"{__version__} {version('llama-cpp-python')}"
        if self._findings.software != software:
            self._findings = _Findings(software, digests=self._findings.digests)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for chore in (self._keep_inspecting, self._keep_hashing, self._keep_saving):
                group.create_task(chore())

    def follow(self, cases: Sequence[Case]) -> None:
        """These are the files there are now."""
        self._cases = sorted(cases, key=lambda case: -case.files[0].modified_ns)
        self._to_inspect.set()
        self._to_hash.set()

    def facts(self, case: Case) -> Facts | None:
        return self._findings.facts.get(case.key) or self._failures.get(case.key)

    def digest(self, files: Sequence[File]) -> str | None:
        """A file's SHA-256. For a split model, that of its parts' digests, one a line."""
        digests = [self._findings.digests.get(file.stamp) for file in files]
        if None in digests:
            return None
        if len(digests) == 1:
            return digests[0]
        return hashlib.sha256("".join(f"{digest}\n" for digest in digests).encode()).hexdigest()

    def remember_digest(self, path: Path, digest: str) -> None:
        self._findings.digests[File.at(path).stamp] = digest

    async def _keep_inspecting(self) -> None:
        while await self._to_inspect.wait():
            self._to_inspect.clear()
            while batch := [case for case in self._cases if not self.facts(case)][:_BATCH]:
                await self._inspect(batch)

    async def _inspect(self, batch: list[Case]) -> None:
        subjects, budget = [], _HASHED_AT_ONCE
        for case in batch:
            size = sum(file.size for file in case.files)
            hashed = size <= budget and not self.digest(case.files)
            budget -= size * hashed
            subjects.append(case.subject(with_digests=hashed))
        case = batch[0]
        try:
            async with one_shot(_WORKER, Inspect(subjects)) as worker:
                for case in batch:
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        facts = await worker.receive(Decoder(Facts))
                    self._findings.facts[case.key] = replace(facts, digests=())
                    self._learn(dict(zip(case.files, facts.digests, strict=False)))
        except (OSError, Problem) as error:
            cause = "It took too long." if isinstance(error, TimeoutError) else str(error)
            fault = f"It could not be inspected, and may be damaged. {cause}"
            self._failures[case.key] = Facts(fault.removesuffix(" Try again."))
            pause = self._pauses.get(case.key, _FIRST_RETRY_SECONDS)
            self._pauses[case.key] = 4 * pause
            asyncio.get_running_loop().call_later(pause, self._retry, case.key)
            self._on_finding()

    def _retry(self, key: str) -> None:
        del self._failures[key]
        self._to_inspect.set()

    async def _keep_hashing(self) -> None:
        while await self._to_hash.wait():
            self._to_hash.clear()
            while file := min(self._unhashed(), key=lambda file: file.size, default=None):
                digest = None
                with suppress(OSError, Problem):
                    async with one_shot(_WORKER, Hash(str(file.path))) as worker:
                        digest = (await worker.receive(Decoder(Hashed))).digest
                self._learn({file: digest})

    def _unhashed(self) -> list[File]:
        return [
            file
            for case in self._cases
            if (facts := self.facts(case)) and not (facts.fault or facts.projector)
            for file in case.files
            if file.stamp not in self._findings.digests and file.stamp not in self._unhashable
        ]

    def _learn(self, digests: dict[File, str | None]) -> None:
        for file, digest in digests.items():
            if digest:
                self._findings.digests[file.stamp] = digest
            else:
                self._unhashable.add(file.stamp)
        self._to_hash.set()
        self._to_save.set()
        self._on_finding()

    async def _keep_saving(self) -> None:
        while await self._to_save.wait():
            self._to_save.clear()
            found = self._findings
            keys = {case.key for case in self._cases}
            stamps = {file.stamp for case in self._cases for file in case.files}
            current = _Findings(
                found.software,
                {key: facts for key, facts in found.facts.items() if key in keys},
                {stamp: digest for stamp, digest in found.digests.items() if stamp in stamps},
            )
            try:
                await asyncio.to_thread(
                    write_durably, self._cache_file, msgspec.json.encode(current)
                )
            except OSError as error:
                log.warning(f"cannot write {self._cache_file}: {error.strerror}")
