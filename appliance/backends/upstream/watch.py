"""Keeps asking an upstream for its models, so that nobody else ever has to wait for it."""

import asyncio
import logging
import time
from contextlib import suppress

from appliance.backends.upstream.faults import Refused, Silent
from appliance.backends.upstream.link import Link
from appliance.backends.upstream.runtime import Runtime, Served
from appliance.protocol.errors import Problem
from appliance.protocol.models import Model

log = logging.getLogger(__name__)

PAUSE_SECONDS = 5.0
# The pause while it is away, and when somebody wants news.
SHORT_PAUSE_SECONDS = 1.0
# Open requests are given up when a survey fails and it has sent nothing at all for this long.
SILENCE_SECONDS = 20.0
_MAX_NAME = 400


class Watch:
    def __init__(self, link: Link, runtime: Runtime) -> None:
        self.served: dict[str, Served] = {}
        """By id. They stay while the upstream is away."""
        self.models: list[Model] = []
        self.fault: str | None = f"The upstream {link.name} has not answered yet."
        self.looked = asyncio.Event()
        self._link = link
        self._runtime = runtime
        self._hurry = asyncio.Event()
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        while True:
            self._hurry.clear()
            await self.look()
            await asyncio.sleep(SHORT_PAUSE_SECONDS)
            if not self.fault:
                with suppress(TimeoutError):
                    async with asyncio.timeout(PAUSE_SECONDS - SHORT_PAUSE_SECONDS):
                        await self._hurry.wait()

    def hurry(self) -> None:
        self._hurry.set()

    async def look(self) -> None:
        async with self._turn:
            began = time.monotonic()
            try:
                self._found(await self._runtime.survey())
            except Problem as problem:
                # A server whose threads are all busy streaming answers is slow, not dead.
                busy = isinstance(problem, Silent) and self._link.heard_at > began
                if self.fault or not busy:
                    self._lost(problem.summary if isinstance(problem, Refused) else problem.detail)
            except Exception as error:
                log.error("internal error", exc_info=error)
                self._lost("The appliance met a fault of its own. Its log says where.")
            self.looked.set()

    def _found(self, found: list[Served]) -> None:
        usable = (one for one in found if 0 < len(one.name) <= _MAX_NAME and one.name.isprintable())
        self.served = {one.model.id: one for one in usable}
        self.models = [one.model for one in self.served.values()]
        if self.fault:
            facts = {"upstream": self._link.name, "models": len(self.models)}
            log.info("upstream available", extra={"facts": facts})
        self.fault = None

    def _lost(self, fault: str) -> None:
        if time.monotonic() - self._link.heard_at > SILENCE_SECONDS:
            self._link.hang_up()
        if fault != self.fault:
            facts = {"upstream": self._link.name, "fault": fault}
            log.warning("upstream unavailable", extra={"facts": facts})
        self.fault = fault
        self._runtime.forget()
        away = {"state": "unavailable", "fault": fault, "placement": None, "expires_at": None}
        self.models = [one.model.model_copy(update=away) for one in self.served.values()]
