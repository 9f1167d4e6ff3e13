"""The settings `pull` and `preload`, carried out in the background at the start."""

import logging

from appliance.config import Settings
from appliance.core.catalog import Catalog
from appliance.core.devices import OWNER
from appliance.core.tasks import Tasks
from appliance.protocol.errors import Problem
from appliance.protocol.tasks import PullRequest, PullTaskRequest

log = logging.getLogger(__name__)


async def provision(settings: Settings, catalog: Catalog, tasks: Tasks) -> None:
    for name in settings.pull:
        try:
            if not await _present(catalog, name):
                await _pull(tasks, name)
        except Problem as problem:
            log.error(f"cannot pull {name}: {problem.detail}")
    for name in settings.preload:
        try:
            await catalog.load(name)
        except Problem as problem:
            log.error(f"cannot preload {name}: {problem.detail}")


async def _present(catalog: Catalog, name: str) -> bool:
    try:
        await catalog.resolve(name)
    except Problem:
        return False
    return True


async def _pull(tasks: Tasks, name: str) -> None:
    task = await tasks.submit(OWNER, PullTaskRequest(request=PullRequest(model=name)))
    async for _ in tasks.follow(OWNER, task.id):
        pass
    if error := (await tasks.get(OWNER, task.id)).error:
        raise Problem.from_details(error)
