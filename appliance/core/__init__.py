"""The one execution core. Every interface is a conversion on top of it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

from appliance.backends.contract import Backend, Puller
from appliance.config import Settings
from appliance.core import errands
from appliance.core.admission import Admission, revoked
from appliance.core.catalog import Catalog
from appliance.core.devices import Devices
from appliance.core.feed import as_problem
from appliance.core.generation import Runtime
from appliance.core.memory import RequestMemory
from appliance.core.metrics import Metrics
from appliance.core.pairing import Code, Pairing
from appliance.core.provision import provision
from appliance.core.quarantine import Quarantine
from appliance.core.responses import Responses
from appliance.core.tasks import Tasks
from appliance.protocol.base import now
from appliance.protocol.devices import Device
from appliance.protocol.errors import Problem
from appliance.store import Store
from appliance.store.retention import erase_expired

log = logging.getLogger(__name__)

_HOUSEKEEPING_SECONDS = 300.0


class Core:
    def __init__(
        self, settings: Settings, store: Store, backends: Mapping[str, Backend], puller: Puller
    ) -> None:
        self.settings = settings
        self.store = store
        self.backends = backends
        self.started_at = now()
        self.metrics = Metrics()
        self.memory = RequestMemory(settings.limits.request_memory)
        self.devices = Devices(store.devices)
        self.pairing = Pairing(self.devices)
        self.catalog = Catalog(settings, list(backends.values()))
        self._admission = Admission(settings.limits, self.devices, store.devices)
        runtime = Runtime(self.catalog, store.turns, Quarantine(), self.metrics, self.memory)
        self.tasks = Tasks(store.tasks, runtime, puller, self._admission, self._forget)
        self.responses = Responses(runtime, self._admission, self.tasks, self._forget)

    @asynccontextmanager
    async def running(self, show_code: Callable[[Code], None]) -> AsyncIterator[None]:
        await self.devices.load()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._close)
            for backend in self.backends.values():
                await backend.start()
            await self.tasks.resume_all()
            for chore in (
                self.pairing.keep_first_code(show_code),
                self._keep_house(),
                provision(self.settings, self.catalog, self.tasks),
            ):
                stack.callback(asyncio.create_task(chore).cancel)
            yield

    def stop(self) -> None:
        """End the open streams and pause the tasks, so that the connections can close."""
        self._admission.close()

    async def revoke(self, device_id: str, *, by: Device) -> None:
        self.devices.disown(device_id, by=by.id)
        self.pairing.device_revoked(device_id)
        self._admission.interrupt(device_id, revoked())
        await errands.to_the_end(self._erase_device(device_id))

    async def _erase_device(self, device_id: str) -> None:
        """The mark is set first and removed last, so that a kill in between loses no step."""
        await self.store.devices.mark(device_id)
        await self.tasks.wait_for(device_id)
        try:
            await self._forget(device_id)
        finally:
            await self.store.devices.remove(device_id)

    async def _forget(self, owner: str, response_id: str | None = None) -> None:
        for backend in self.backends.values():
            await backend.forget(owner, response_id)

    async def _keep_house(self) -> None:
        # Half the retention, if that is shorter, keeps expiry prompt.
        pause = min(_HOUSEKEEPING_SECONDS, self.settings.retention_days * 12 * 3600)
        while True:
            chores: list[Callable[[], Awaitable[None]]] = [
                *(partial(self._erase_device, marked) for marked in self.store.devices.marked()),
                partial(erase_expired, self.store.database),
                self.devices.save_last_seen,
                self.store.database.compact,
            ]
            for chore in chores:
                # On a full disk the first ones fail, and the last makes room.
                try:
                    await chore()
                except Exception as error:
                    log.warning(as_problem(error).detail)
            await asyncio.sleep(pause)

    async def _close(self) -> None:
        self.stop()
        await errands.all_ended()
        await self.tasks.wait_for()
        with suppress(Problem):
            await self.devices.save_last_seen()
        await asyncio.gather(*(backend.close() for backend in self.backends.values()))
