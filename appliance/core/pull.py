"""Fetching a model, as the work of a task."""

import logging
import time
from contextlib import aclosing

from appliance.backends.contract import Puller
from appliance.core.feed import Feed
from appliance.protocol.errors import Problem
from appliance.protocol.events import PullEnded, PullProgress
from appliance.protocol.models import Model
from appliance.protocol.responses import Ending
from appliance.store.tasks import Progress

log = logging.getLogger(__name__)

_LOG_SECONDS = 10


class Pull:
    def __init__(self, puller: Puller, name: str) -> None:
        self._puller = puller
        self._name = name
        self._model: Model | None = None

    async def produce(self, feed: Feed, *, suspect: bool = False) -> None:
        logged = 0.0
        async with aclosing(self._puller.pull(self._name)) as steps:
            async for step in steps:
                if not isinstance(step, PullProgress):
                    self._model = step
                    continue
                feed.pending.events.append(step)
                feed.changed.notify()
                if time.monotonic() - logged > _LOG_SECONDS:
                    logged = time.monotonic()
                    done = f"{step.completed / step.total:.0%}" if step.total else None
                    log.info(step.stage, extra={"facts": {"model": self._name, "done": done}})

    def absorb(self, progress: Progress) -> None:
        """What a pull has done is in the files that it left."""

    def end(self, ending: Ending, problem: Problem | None) -> tuple[PullEnded, None]:
        error = problem.details() if problem else None
        fields = {"type": f"pull.{ending}", "model": self._model, "error": error}
        return PullEnded.model_validate(fields), None
