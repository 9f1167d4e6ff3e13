"""A pull from start to end: resolve, download, convert, and move into the volume."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from msgspec.msgpack import Decoder

from appliance.backends.llama.entries import Entry
from appliance.backends.llama.hub_messages import Download, Downloaded, Progress, Resolve, Resolved
from appliance.backends.llama.library import Library
from appliance.backends.llama.one_shot import one_shot
from appliance.backends.llama.process import Process
from appliance.config import Settings
from appliance.engine.convert.messages import Convert, Converted, Converting
from appliance.engine.messages import Failed
from appliance.models.names import parse_name, without_latest
from appliance.models.plan import Plan, unconvertible
from appliance.models.pulled import PulledModels, volume_problem
from appliance.protocol.errors import Problem
from appliance.protocol.events import PullProgress

T = TypeVar("T")

_REPORT_SECONDS = 0.25
_SILENCE_SECONDS = 600  # Longer than the library's own retries, and the hub's rate limit.
_NETWORK = {
    *("ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"),
    *("SSL_CERT_DIR", "SSL_CERT_FILE", "HF_HUB_DOWNLOAD_TIMEOUT"),
}
_FROM_HUB: Decoder[Any] = Decoder(Resolved | Progress | Downloaded | Failed)
_FROM_CONVERTER: Decoder[Converting | Converted] = Decoder(Converting | Converted)


class Pulls:
    def __init__(self, settings: Settings, library: Library) -> None:
        self._hub = settings.hub
        self._volume = settings.models_dir
        self._library = library
        self._pulled = PulledModels(settings.models_dir)
        self._running: dict[str, PullProgress] = {}

    async def pull(self, name: str) -> AsyncGenerator[PullProgress | Entry, None]:
        """Yields progress, and last the model."""
        order = Resolve(parse_name(name, self._hub.url), self._hub.url, self._token())
        network = {key: text for key, text in os.environ.items() if key.upper() in _NETWORK}
        yield PullProgress(stage="resolving")
        async with one_shot("appliance.backends.llama.hub_worker", order, network) as hub:
            plan: Plan = (await _next(hub)).plan
            # A second pull of one model watches the first, and takes over if that one stops.
            while progress := self._running.get(plan.key):
                yield progress
                await asyncio.sleep(_REPORT_SECONDS)
            self._running[plan.key] = PullProgress(stage="resolving")
            try:
                if not await self._is_intact(plan):
                    async with aclosing(self._fetch(hub, plan)) as steps:
                        async for progress in steps:
                            self._running[plan.key] = progress
                            yield progress
                names = [without_latest(name), f"{plan.repository}:{plan.tag}"]
                await self._library.change(lambda: self._pulled.give_names(plan, names))
            finally:
                await hub.close()  # Before another may write to the same files.
                del self._running[plan.key]
        if not (entry := await self._library.entry_in(self._pulled.folder(plan))):
            raise Problem("model_not_found", f"{plan.repository} left no model on the volume.")
        if entry.fault:
            raise Problem(
                "model_faulty",
                f"{entry.id} was pulled and cannot be used: {entry.fault} "
                f"`lmsp rm {entry.id}` deletes it.",
            )
        yield entry

    async def tidy(self) -> None:
        with suppress(Problem):
            await self._library.change(lambda: self._pulled.drop_abandoned(self._running))

    async def _is_intact(self, plan: Plan) -> bool:
        if not await asyncio.to_thread(self._pulled.is_current, plan):
            return False
        entry = await self._library.entry_in(self._pulled.folder(plan))
        if entry is None or entry.fault:
            return False
        return all(
            self._library.inspector.digest([file]) in {None, source.digest}
            for file in entry.files
            if (source := plan.files.get(file.path.name)) and source.has_sha256
        )

    async def _fetch(self, hub: Process, plan: Plan) -> AsyncGenerator[PullProgress, None]:
        workspace = self._pulled.workspace(plan)
        hub.send(Download(str(workspace)))
        while isinstance(step := await _next(hub), Progress):
            yield PullProgress(stage=step.stage, completed=step.completed, total=plan.size)
        yield PullProgress(stage="verifying", completed=plan.size, total=plan.size)
        model_file = workspace / "files" / next(iter(plan.files))
        if plan.architecture:
            name = plan.repository.partition("/")[2]
            model_file = workspace / "converted" / f"{name}-{plan.tag.upper()}.gguf"
            await self._library.change(model_file.parent.mkdir)
            order = Convert(
                str(workspace / "files"), str(model_file), name, plan.architecture, plan.tag.upper()
            )
            async with aclosing(self._convert(plan, order)) as steps:
                async for progress in steps:
                    yield progress
        else:
            for path, file in plan.files.items():
                if file.has_sha256:
                    self._library.inspector.remember_digest(workspace / "files" / path, file.digest)
        await self._library.change(lambda: self._pulled.publish(plan, model_file))

    async def _convert(self, plan: Plan, order: Convert) -> AsyncGenerator[PullProgress, None]:
        reported = 0.0
        async with one_shot("appliance.engine.convert", order) as converter:
            while isinstance(step := await _receive(converter, _FROM_CONVERTER), Converting):
                if time.monotonic() - reported >= _REPORT_SECONDS or step.completed == step.total:
                    reported = time.monotonic()
                    yield PullProgress(
                        stage="converting", completed=step.completed, total=step.total
                    )
        if step.errno:
            raise volume_problem(OSError(step.errno, os.strerror(step.errno)), self._volume)
        if step.refusal:
            await self._library.change(lambda: self._pulled.remove(self._pulled.workspace(plan)))
            raise unconvertible(plan.repository, step.refusal)

    def _token(self) -> str | None:
        """Read for every pull, so that a new token needs no restart."""
        if not (path := self._hub.token_file):
            return None
        try:
            token = path.read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise Problem(
                "hub_denied", f"Cannot read `hub.token_file`, {path}: {error.strerror}."
            ) from None
        if not (token.isascii() and token.isprintable()) or " " in token:
            raise Problem("hub_denied", f"`hub.token_file`, {path}, must hold the token alone.")
        return token


async def _next(hub: Process) -> Any:
    reply = await _receive(hub, _FROM_HUB)
    if isinstance(reply, Failed):
        raise reply.problem()
    return reply


async def _receive(process: Process, decoder: Decoder[T]) -> T:
    try:
        async with asyncio.timeout(_SILENCE_SECONDS):
            return await process.receive(decoder)
    except TimeoutError:
        raise Problem(
            "hub_error", "The pull made no progress for ten minutes. Pull again to carry on."
        ) from None
