"""The backend contract for local models, on the library, the residency and the workers."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from importlib.util import find_spec

from appliance.backends.contract import Batch, Job, Vault
from appliance.backends.llama.disk_cache import DiskCache
from appliance.backends.llama.entries import Entry
from appliance.backends.llama.fitting import Capacity, Grant, grant_for, readable_size
from appliance.backends.llama.library import Library
from appliance.backends.llama.memory import main_memory
from appliance.backends.llama.process import find_devices
from appliance.backends.llama.pulls import Pulls
from appliance.backends.llama.residency import Residency
from appliance.backends.llama.worker import Worker
from appliance.config import Settings
from appliance.engine.messages import Devices, Load
from appliance.models.names import parse_name
from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Fatal, Problem
from appliance.protocol.events import PullProgress
from appliance.protocol.models import Model
from appliance.protocol.requests import EmbeddingRequest
from appliance.protocol.responses import Embeddings

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 1.9
_TIDY_SECONDS = 3600
_DEVICE_TRIES = 3  # One killed worker must not hide a GPU until the next start.
NO_ENGINE = (
    "Local models need llama.cpp, which is not installed. In the project's folder, run "
    "`scripts/setup` or `pip install '.[engine]'`, which need a C++ compiler, and restart."
)
_DRIVER_CRASHED = 'Looking for a GPU crashed. Check its driver, or set engine.device = "cpu".'


class LlamaBackend:
    """A `Backend` and a `Puller`."""

    def __init__(self, settings: Settings, vault: Vault) -> None:
        self._settings = settings
        self._has_engine = find_spec("llama_cpp") is not None
        self._disk = DiskCache(settings, vault)
        self._library = Library(settings, self._notice_change)
        self._pulls = Pulls(settings, self._library)
        self._residency: Residency[Worker] = Residency(
            self._capacity, settings.memory.idle_minutes * 60
        )
        self._listed: list[Model] | None = None
        self._devices: Devices | None = None
        self._devices_known = asyncio.Event()
        self._chores: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        settings = self._settings
        with suppress(OSError):
            settings.models_dir.mkdir(parents=True, exist_ok=True)
        chores = self._library.run(inspect=self._has_engine), self._tidy(), self._find_devices()
        self._chores = [asyncio.create_task(chore) for chore in chores]
        for chore in self._chores:
            chore.add_done_callback(_log_failure)
        if not self._has_engine:
            if not settings.upstreams:
                log.warning(NO_ENGINE)
        elif settings.engine.device == "gpu":
            await self._devices_known.wait()
            if not (self._devices and self._devices.gpus):
                raise Fatal(self._devices.fault if self._devices else _DRIVER_CRASHED)

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(self._residency.close(), *self._chores, return_exceptions=True)

    def models(self) -> Sequence[Model]:
        if self._listed is None:
            capacity = self._capacity()
            entries = self._library.entries.values()
            self._listed = [entry.described(self._foreseen(entry, capacity)) for entry in entries]
        return [self._as_it_runs(model) for model in self._listed]

    async def refresh(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_SECONDS):
                await self._library.settle(lambda found: self._has_engine)
        self._listed = None

    def explain_missing(self, name: str) -> Problem | None:
        if not self._library.is_pending(name):
            detail = "A folder of extra_model_dirs is still being read. Try again."
            waking = Problem("backend_unavailable", detail, retry_after=0)
            return waking if self._library.is_incomplete else None
        if not self._has_engine:
            return Problem("engine_missing", NO_ENGINE)
        detail = "The model's file is still being inspected. Try again."
        return Problem("backend_unavailable", detail, retry_after=0)

    async def generate(self, job: Job) -> AsyncGenerator[Batch, None]:
        async with (
            self._worker(job.request.model, job.request.keep_alive) as worker,
            aclosing(worker.generate(job)) as batches,
        ):
            async for batch in batches:
                yield batch

    async def embed(self, request: EmbeddingRequest, owner: str) -> Embeddings:
        async with self._worker(request.model, request.keep_alive) as worker:
            return await worker.embed(request, owner)

    async def load(self, model: str, keep_alive: float | None = None) -> None:
        async with self._worker(model, keep_alive):
            pass

    async def unload(self, model: str) -> None:
        await self._residency.unload(model)

    async def delete(self, model: str) -> None:
        entry = await self._entry(model)
        if entry.found.read_only:
            raise Problem(
                "model_read_only",
                f"{model} lies in a folder that the appliance only reads. Delete its file there.",
            )
        if self._residency.is_wanted(model):
            raise Problem("model_busy", f"{model} is answering. Try again when it has finished.")
        await self._library.delete(entry)
        await self._residency.unload(model)

    async def forget(self, owner: str, response_id: str | None = None) -> None:
        """A deleted turn lives on in later turns' states, so all of the device's are erased."""
        await asyncio.gather(*(worker.forget(owner) for worker in self._workers()))
        await asyncio.to_thread(self._disk.forget, owner)

    def status(self) -> JsonObject:
        if not self._has_engine:
            return {"engine": NO_ENGINE}
        slots = self._residency.slots
        capacity = self._capacity()
        facts: JsonObject = {
            "models": len(self._library.entries),
            "loaded": ", ".join(slots) or "none",
            "memory granted": readable_size(sum(slot.size for slot in slots.values())),
            "memory for models": readable_size(capacity.main + capacity.gpu),
        }
        if devices := self._devices:
            facts |= {
                "device": ", ".join(gpu.name for gpu in devices.gpus) or "CPU",
                "threads": self._settings.engine.threads or devices.threads,
                "sandbox": ", ".join(devices.protections) or "none",
            }
        return facts

    def check(self, name: str) -> None:
        parse_name(name, self._settings.hub.url)

    async def pull(self, name: str) -> AsyncGenerator[PullProgress | Model, None]:
        if not self._has_engine:
            raise Problem("engine_missing", NO_ENGINE)
        async with aclosing(self._pulls.pull(name)) as steps:
            async for step in steps:
                if isinstance(step, PullProgress):
                    yield step
                else:
                    yield next(model for model in self.models() if model.id == step.id)

    @asynccontextmanager
    async def _worker(self, model: str, keep_alive: float | None) -> AsyncIterator[Worker]:
        await self._devices_known.wait()
        entry = await self._entry(model)
        if entry.fault:
            raise Problem("model_faulty", f"{model} cannot be used: {entry.fault}", param="model")
        start = partial(self._start_worker, entry)
        async with self._residency.lease(entry.demand, start, keep_alive) as worker:
            yield worker

    async def _entry(self, model: str) -> Entry:
        if entry := await self._library.current(model):
            return entry
        raise Problem("model_not_found", f"The file of {model} has been removed.", param="model")

    async def _start_worker(self, entry: Entry, grant: Grant) -> Worker:
        engine, began = self._settings.engine, time.monotonic()
        load = Load(
            files=[str(file.path) for file in entry.found.files],
            context=grant.context,
            memory=grant.memory,
            embeddings=entry.embeds,
            projector=str(entry.projector.files[0].path)
            if entry.projector and entry.sees
            else None,
            template=entry.template,
            kv_type=entry.settings.kv_type,
            device=engine.device,
            threads=engine.threads,
        )
        worker = await Worker.start(load, self._disk, engine.step_seconds)
        facts = {"model": entry.id, "context": worker.context, "device": worker.placement.device}
        log.info("loaded", extra={"facts": facts | {"seconds": f"{time.monotonic() - began:.1f}"}})
        return worker

    def _workers(self) -> list[Worker]:
        return [slot.runner for slot in self._residency.slots.values() if slot.runner]

    def _capacity(self) -> Capacity:
        limit, free = self._settings.memory.limit, main_memory()
        gpus = self._devices.gpus if self._devices else []
        return Capacity(min(limit or free, free), sum(g.free for g in gpus if not g.integrated))

    def _foreseen(self, entry: Entry, capacity: Capacity) -> int | None:
        """The context that a model would get now."""
        if entry.fault:
            return None
        others = [slot for model, slot in self._residency.slots.items() if model != entry.id]
        try:
            return grant_for(entry.demand, capacity, others).context
        except Problem:
            return entry.demand.least_context

    def _as_it_runs(self, model: Model) -> Model:
        slot = self._residency.slots.get(model.id)
        if not slot or model.fault or (slot.leaving and not slot.users):
            return model
        worker = slot.runner
        update = {
            "state": "loaded" if worker else "loading",
            "context_length": worker.context if worker else slot.context,
            "placement": worker and worker.placement,
            "expires_at": slot.expires_at,
        }
        return model.model_copy(update=update)

    def _notice_change(self) -> None:
        self._listed = None
        for model, slot in list(self._residency.slots.items()):
            entry = self._library.entries.get(model)
            if not entry or entry.demand != slot.demand:
                self._residency.dismiss(slot, "its files changed")

    async def _find_devices(self) -> None:
        try:
            for _ in range(_DEVICE_TRIES if self._has_engine else 0):
                try:
                    self._devices = await find_devices(self._settings.engine.device)
                    return
                except Problem as problem:
                    log.error(f"cannot list the devices: {problem.detail}")
        finally:
            self._devices_known.set()

    async def _tidy(self) -> None:
        while True:
            await asyncio.to_thread(self._disk.trim)
            await self._pulls.tidy()
            await asyncio.sleep(_TIDY_SECONDS)


def _log_failure(chore: asyncio.Task[None]) -> None:
    if not chore.cancelled() and (error := chore.exception()):
        log.error("background work on local models stopped", exc_info=error)
