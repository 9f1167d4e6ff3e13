"""One upstream as a backend, whatever its kind."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress

from appliance.backends.contract import Batch, Job
from appliance.backends.upstream.answer import Answer
from appliance.backends.upstream.exchange import Exchange
from appliance.backends.upstream.faults import Absent, Dropped, Refused
from appliance.backends.upstream.forcing import WrittenCall, asking_for_call
from appliance.backends.upstream.link import Link
from appliance.backends.upstream.runtime import Runtime, Served
from appliance.backends.upstream.truncation import ever_shorter
from appliance.backends.upstream.vectors import packed
from appliance.backends.upstream.watch import Watch
from appliance.config.upstreams import UpstreamSettings
from appliance.dialects.fields import unsupported
from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Problem
from appliance.protocol.items import ToolCall, ToolResult
from appliance.protocol.models import Model
from appliance.protocol.requests import EmbeddingRequest
from appliance.protocol.responses import Embeddings

# For this long after the start, a name that is not listed waits for the first survey.
_OPENING_SECONDS = 2.0
_UNLOAD_SECONDS = 10.0
# Keeps a reply of long vectors well within the limit on a body.
_TEXTS_A_CALL = 256
# A task is tried again while it has no output. One that kills its upstream must not do so for ever.
DROPS_TO_FAIL = 5
_DROPS_REMEMBERED = 4096


class UpstreamBackend:
    def __init__(self, settings: UpstreamSettings, link: Link, runtime: Runtime) -> None:
        self._settings = settings
        self._link = link
        self._runtime = runtime
        self._watch = Watch(link, runtime)
        self._watching: asyncio.Task[None] | None = None
        self._opening_ends = 0.0
        self._awaited = False
        self._running: dict[asyncio.Event, str] = {}
        self._drops: dict[tuple[str, int | None], int] = {}

    async def start(self) -> None:
        self._opening_ends = time.monotonic() + _OPENING_SECONDS
        self._watching = asyncio.create_task(self._watch.run())

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])
        await self._link.close()

    def models(self) -> Sequence[Model]:
        return self._watch.models

    async def refresh(self) -> None:
        self._watch.hurry()
        # Only the caller whom `explain_missing` has just told to come back waits. No listing does.
        if self._awaited:
            self._awaited = False
            with suppress(TimeoutError):
                async with asyncio.timeout(self._opening_ends - time.monotonic()):
                    await self._watch.looked.wait()

    def explain_missing(self, name: str) -> Problem | None:
        if not (fault := self._watch.fault):
            return None
        if not self._watch.looked.is_set() and time.monotonic() < self._opening_ends:
            self._awaited = True
            return Problem("backend_unavailable", fault, retry_after=0)
        # A bare name is not claimed, or a dead upstream would turn every typo into a wait.
        ours = name.strip().lower().startswith(f"{self._settings.name.lower()}/")
        return Problem("backend_unavailable", fault, retry_after=5) if ours else None

    async def generate(self, job: Job) -> AsyncGenerator[Batch, None]:
        if job.resume:
            raise Problem(
                "not_resumable",
                "The answer was interrupted, and an upstream cannot carry on from the middle of "
                "one. What it had is kept. Send the request again.",
            )
        request = job.request
        with self._using(request.model) as served:
            has_calls = any(isinstance(item, ToolCall | ToolResult) for item in request.items)
            if has_calls and not served.model.capabilities.tools:
                raise unsupported("input", f"{request.model} would not be shown its tool calls")
            answer = Answer(request)
            if request.must_call and not self._runtime.forces_calls:
                answer, request = WrittenCall(request), asking_for_call(request)
            calls = (
                call
                for shorter in ever_shorter(request, served.model.context_length)
                for call in self._runtime.calls(served, shorter, job.owner)
            )
            exchange = Exchange(self._link, self._runtime.read_line, answer)
            try:
                async with aclosing(exchange.batches(calls)) as batches:
                    async for batch in batches:
                        yield batch
            except Dropped:
                self._count_drop(job)
                raise
            except Refused as refused:
                raise await self._advised(refused, served, 'truncation to "auto"') from None

    async def embed(self, request: EmbeddingRequest, owner: str) -> Embeddings:
        vectors: list[bytes] = []
        tokens = 0
        with self._using(request.model) as served:
            for start in range(0, len(request.input), _TEXTS_A_CALL):
                texts = request.input[start : start + _TEXTS_A_CALL]
                part = request.model_copy(update={"input": texts})
                try:
                    floats, used = await self._runtime.embed(served, part)
                except Refused as refused:
                    raise await self._advised(refused, served, "truncate") from None
                vectors += await asyncio.to_thread(packed, floats, len(texts), request.dimensions)
                tokens += used
        return Embeddings(request.model, vectors, tokens)

    async def load(self, model: str, keep_alive: float | None = None) -> None:
        with self._using(model) as served:
            try:
                await self._runtime.load(served, keep_alive)
            except Refused as refused:
                # A failed preload is logged.
                raise refused.unquoted() from None
        await self._watch.look()

    async def unload(self, model: str) -> None:
        for ended in [ended for ended, used in self._running.items() if used == model]:
            await ended.wait()
        await self._watch.look()
        await self._runtime.unload(self._served(model))
        # Another client of the upstream may be keeping it loaded, so the wait has an end.
        deadline = time.monotonic() + _UNLOAD_SECONDS
        await self._watch.look()
        while self._served(model).model.state == "loaded" and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
            await self._watch.look()

    async def delete(self, model: str) -> None:
        raise Problem(
            "model_read_only",
            f"{model} belongs to the upstream {self._settings.name}. Delete it there.",
        )

    async def forget(self, owner: str, response_id: str | None = None) -> None:
        """Nothing is kept here, and no upstream lets its caches be erased by conversation."""

    def status(self) -> JsonObject:
        servers = {served.server for served in self._watch.served.values()}
        return {
            "upstream": ", ".join(sorted(servers)) or self._settings.kind,
            "url": self._settings.url,
            "state": "unavailable" if self._watch.fault else "available",
            **({"fault": self._watch.fault} if self._watch.fault else {}),
            "models": len(self._watch.models),
            "running": len(self._running),
        }

    def _served(self, model: str) -> Served:
        if self._watch.fault:
            raise Problem("backend_unavailable", self._watch.fault, retry_after=5)
        if model not in self._watch.served:
            raise Problem("model_not_found", f"Its upstream no longer has {model}.", param="model")
        return self._watch.served[model]

    @contextmanager
    def _using(self, model: str) -> Iterator[Served]:
        served, ended = self._served(model), asyncio.Event()
        self._running[ended] = model
        try:
            yield served
        except Problem as problem:
            if isinstance(problem, Absent) or problem.code in ("model_not_found", "upstream_error"):
                self._watch.hurry()
            raise
        finally:
            del self._running[ended]
            ended.set()
            if served.model.state != "loaded":
                self._watch.hurry()

    def _count_drop(self, job: Job) -> None:
        choice = (job.response_id, job.request.seed)
        drops = self._drops.pop(choice, 0) + 1
        if drops == DROPS_TO_FAIL:
            raise Problem(
                "upstream_error",
                f"The upstream {self._settings.name} broke off {drops} times while it had this "
                "request. Its own log may say why.",
            )
        self._drops[choice] = drops
        if len(self._drops) > _DROPS_REMEMBERED:
            del self._drops[next(iter(self._drops))]

    async def _advised(self, refused: Refused, served: Served, setting: str) -> Problem:
        if refused.code != "context_length_exceeded":
            return refused
        model = served.model
        if model.context_length is None:
            # Ollama tells it once the model is loaded, which this request has just brought about.
            await self._watch.look()
            model = self._watch.served.get(model.id, served).model
        length = f", {model.context_length} tokens" if model.context_length else ""
        return Problem(
            refused.code,
            f"The input does not fit the context of {model.id}{length}. Shorten it, or set "
            f"{setting}. {refused.detail}",
            param="input",
        )
