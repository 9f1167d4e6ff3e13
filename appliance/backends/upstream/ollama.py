"""Ollama, through its own API: its OpenAI one cannot stop it from cutting a prompt."""

from collections.abc import Sequence

from appliance.backends.upstream.faults import Refused
from appliance.backends.upstream.link import Link
from appliance.backends.upstream.runtime import SURVEY_SECONDS, Call, Served, listed
from appliance.config.upstreams import UpstreamSettings
from appliance.dialects.ollama.outgoing import answer, models
from appliance.dialects.ollama.outgoing.models import Entry
from appliance.dialects.ollama.outgoing.request import to_body
from appliance.protocol.base import JsonObject, now
from appliance.protocol.errors import Problem
from appliance.protocol.requests import EmbeddingRequest, ResponseRequest

# Earlier releases pass over `truncate`, `shift` or `logprobs` without a word.
_OLDEST = (0, 12, 11)
_BUILT_FROM_SOURCE = (0, 0, 0)


class Ollama:
    forces_calls = False
    read_line = staticmethod(answer.read_line)

    def __init__(self, settings: UpstreamSettings, link: Link) -> None:
        self._settings = settings
        self._link = link
        self._since = now()
        self._server: str | None = None
        # By digest. Ollama's default context is not told, but a loaded model's is.
        self._shown: dict[str, JsonObject] = {}
        self._last_context: dict[str, int] = {}

    async def survey(self) -> list[Served]:
        self._server = server = self._server or await self._version()
        stored = models.read_entries(await self._ask("/api/tags"))
        running = {entry.name: entry for entry in models.read_entries(await self._ask("/api/ps"))}
        # A cloud model would send prompts out of the house.
        stored = [entry for entry in stored if not entry.remote_host]
        for gone in self._shown.keys() - {entry.digest for entry in stored}:
            del self._shown[gone]
            self._last_context.pop(gone, None)
        found = []
        for entry in stored:
            facts = await self._facts(entry, running.get(entry.name))
            short = [entry.name.removesuffix(":latest")]
            model = listed(self._settings.name, entry.name, short, self._since, **facts)
            found.append(Served(entry.name, model, server))
        return found

    def forget(self) -> None:
        self._server = None
        self._shown.clear()
        self._last_context.clear()

    def calls(self, served: Served, request: ResponseRequest, owner: str) -> list[Call]:
        body, loading = to_body(request, served.model), self._loading(served, request.keep_alive)
        options = body["options"] | loading["options"]
        path = "/api/generate" if request.is_completion else "/api/chat"
        return [Call(path, body | loading | {"options": options})]

    async def embed(
        self, served: Served, request: EmbeddingRequest
    ) -> tuple[Sequence[Sequence[float]], int]:
        body = {"input": request.input, "truncate": request.truncate}
        reply = await self._link.fetch(
            "/api/embed", body | self._loading(served, request.keep_alive)
        )
        return answer.read_embeddings(reply)

    async def load(self, served: Served, keep_alive: float | None) -> None:
        path = "/api/generate" if served.model.capabilities.chat else "/api/embed"
        await self._link.fetch(path, self._loading(served, keep_alive))

    async def unload(self, served: Served) -> None:
        await self._link.fetch("/api/generate", self._loading(served, 0))

    def _loading(self, served: Served, keep_alive: float | None) -> JsonObject:
        """The same options every time, since a change makes Ollama load the model again."""
        context = self._settings.context
        body = {"model": served.name, "options": {"num_ctx": context} if context else {}}
        return body | ({} if keep_alive is None else {"keep_alive": keep_alive})

    async def _ask(self, path: str, body: JsonObject | None = None) -> bytes:
        return await self._link.fetch(path, body, seconds=SURVEY_SECONDS)

    async def _version(self) -> str:
        version = models.read_version(await self._ask("/api/version"))
        written, oldest = (".".join(map(str, each)) for each in (version, _OLDEST))
        if _BUILT_FROM_SOURCE < version < _OLDEST:
            raise Problem(
                "upstream_error",
                f"The upstream {self._settings.name} is Ollama {written}, which may cut a prompt "
                f"without telling. Update it to {oldest} or later.",
            )
        return f"Ollama {written}"

    async def _facts(self, entry: Entry, running: Entry | None) -> JsonObject:
        facts = models.stored_facts(entry)
        if entry.digest not in self._shown:
            try:
                reply = await self._ask("/api/show", {"model": entry.name})
            except Refused as refused:
                return facts | {"state": "faulty", "fault": refused.summary}
            self._shown[entry.digest] = models.read_shown(reply)
        facts |= self._shown[entry.digest]
        if running:
            facts |= models.running_facts(running)
            self._last_context[entry.digest] = running.context_length
        context = (
            self._settings.context
            or facts["context_length"]
            or self._last_context.get(entry.digest)
        )
        usable = min(context, facts["trained_context_length"] or context) if context else None
        return facts | {"context_length": usable}
