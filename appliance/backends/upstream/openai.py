"""Servers with OpenAI's API. vLLM and llama-server are told apart, as they can do more."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from urllib.parse import urlencode

from appliance.backends.upstream import probes
from appliance.backends.upstream.faults import Refused
from appliance.backends.upstream.link import Link
from appliance.backends.upstream.runtime import SURVEY_SECONDS, Call, Served, listed
from appliance.config.upstreams import UpstreamSettings
from appliance.dialects.fields import unsupported
from appliance.dialects.openai.outgoing import answer, models
from appliance.dialects.openai.outgoing.models import Entry
from appliance.dialects.openai.outgoing.request import LLAMA_SERVER, PLAIN, VLLM, to_body
from appliance.protocol.base import now
from appliance.protocol.errors import Problem
from appliance.protocol.models import ModelCapabilities
from appliance.protocol.requests import EmbeddingRequest, ResponseRequest

_VLLM, _OTHER = "vLLM", "an OpenAI-compatible server"
_LLAMA, _LLAMA_ROUTER = "llama-server", "llama-server, loading on demand"
_EXTENSIONS = {_VLLM: VLLM, _LLAMA: LLAMA_SERVER, _LLAMA_ROUTER: LLAMA_SERVER, _OTHER: PLAIN}
_STATES = {None: "loaded", "loaded": "loaded", "sleeping": "loaded", "loading": "loading"}
_GENERATES = {"chat", "completion"}
# Ollama gives a model's namespace as its owner, and this is the one of every plain name.
_OLLAMA_NAMESPACE = "library"
# A probe that failed is repeated ever more rarely, since some servers fail at what they cannot do.
RETRY_SECONDS = 5.0


@dataclass(frozen=True)
class _Learned:
    entry: Entry
    abilities: set[str]
    context_length: int | None = None
    doubts: int = 0
    """How often in a row a probe has failed."""
    ask_again_at: float = math.inf


class OpenAI:
    forces_calls = True
    read_line = staticmethod(answer.read_line)

    def __init__(self, settings: UpstreamSettings, link: Link) -> None:
        self._settings = settings
        self._link = link
        self._since = now()
        self._learned: dict[str, _Learned] = {}

    async def survey(self) -> list[Served]:
        entries = models.read_entries(await self._link.fetch("/v1/models", seconds=SURVEY_SECONDS))
        if any(entry.owned_by == _OLLAMA_NAMESPACE and "/" not in entry.id for entry in entries):
            raise Problem(
                "upstream_error",
                f"The upstream {self._settings.name} is an Ollama, whose OpenAI API cuts a long "
                'prompt without telling. Set its kind to "ollama".',
            )
        lengths = {entry.id: entry.max_model_len for entry in entries}
        for gone in self._learned.keys() - lengths.keys():
            del self._learned[gone]
        found = []
        for entry in entries:
            server = _server_of(entry)
            known = await self._learn(entry, server)
            length = known.context_length or entry.max_model_len or lengths.get(entry.parent or "")
            model = listed(
                self._settings.name,
                entry.id,
                entry.aliases or [],
                self._since,
                state="available"
                if server == _OTHER
                else _STATES.get(entry.residence, "available"),
                context_length=length or self._settings.context,
                capabilities=ModelCapabilities(
                    structured_output=bool(known.abilities & _GENERATES),
                    **dict.fromkeys(known.abilities, True),
                ),
                **models.file_facts(known.entry),
            )
            found.append(Served(entry.id, model, server))
        return found

    def forget(self) -> None:
        self._learned.clear()

    def calls(self, served: Served, request: ResponseRequest, owner: str) -> list[Call]:
        body = to_body(request, served.model, _EXTENSIONS[served.server]) | {"model": served.name}
        path = "/v1/completions" if request.raw else "/v1/chat/completions"
        if served.server != _VLLM:
            return [Call(path, body)]
        # With a salt each, devices cannot tell from its cache what the others have asked.
        body["cache_salt"] = sha256(owner.encode()).hexdigest()
        # It refuses a limit that the context cannot hold. Then the context is the limit anyway.
        limits = dict.fromkeys([request.max_output_tokens, None])
        return [Call(path, body | {"max_tokens": limit}) for limit in limits]

    async def embed(
        self, served: Served, request: EmbeddingRequest
    ) -> tuple[Sequence[Sequence[float]], int]:
        body = {"model": served.name, "input": request.input, "encoding_format": "base64"}
        cut = {"truncate_prompt_tokens": -1} if request.truncate and served.server == _VLLM else {}
        try:
            return answer.read_embeddings(await self._link.fetch("/v1/embeddings", body | cut))
        except Refused as refused:
            if request.truncate and refused.code == "context_length_exceeded":
                why = f"a text is too long, and the server of {served.model.id} cannot cut it"
                raise unsupported("truncate", why) from None
            raise

    async def load(self, served: Served, keep_alive: float | None) -> None:
        if served.server == _LLAMA_ROUTER:
            # Unlike /models/load, this answers only when the model is ready.
            await self._link.fetch(_props(served.name, load=True))
        elif served.model.state != "loaded":
            raise self._fixed("load")

    async def unload(self, served: Served) -> None:
        if served.server != _LLAMA_ROUTER:
            raise self._fixed("unload")
        if served.model.state != "available":
            await self._link.fetch("/models/unload", {"model": served.name})

    def _fixed(self, action: str) -> Problem:
        detail = f"The upstream {self._settings.name} cannot be told to {action} a model."
        return Problem("unsupported", f"{detail} Do that where it runs.")

    async def _learn(self, entry: Entry, server: str) -> _Learned:
        """Ask once, since asking may cost tokens or wake a server that sleeps."""
        known = self._learned.get(entry.id)
        declared: set[str] = set(self._settings.capabilities or ())
        assumed = _Learned(entry, declared | _GENERATES)
        if server == _OTHER or entry.residence not in (None, "loaded"):
            return known or assumed
        earlier = known if known and known.entry == entry else None
        if earlier and time.monotonic() < earlier.ask_again_at:
            return earlier
        probe = probes.Probe(self._link, entry.id)
        if server == _VLLM:
            found = await probes.vllm_abilities(probe)
            known = _Learned(entry, declared | found | (earlier.abilities if earlier else set()))
        else:
            try:
                known = await self._ask_llama_server(entry, declared, probe)
            except Refused:
                # A model may be unloaded this moment, and a proxy may pass only /v1.
                return known or assumed
        if probe.doubtful:
            doubts = earlier.doubts if earlier else 0
            again = time.monotonic() + RETRY_SECONDS * 4**doubts
            known = replace(known, doubts=doubts + 1, ask_again_at=again)
        self._learned[entry.id] = known
        return known

    async def _ask_llama_server(
        self, entry: Entry, declared: set[str], probe: probes.Probe
    ) -> _Learned:
        reply = await self._link.fetch(_props(entry.id, load=False), seconds=SURVEY_SECONDS)
        props = models.read_props(reply)
        if await probes.llama_server_embeds(probe):
            return _Learned(entry, {"embeddings"}, props.context_length)
        return _Learned(entry, declared | props.abilities | _GENERATES, props.context_length)


def _server_of(entry: Entry) -> str:
    if entry.owned_by == "llamacpp":
        return _LLAMA_ROUTER if entry.residence else _LLAMA
    return _VLLM if entry.owned_by == "vllm" else _OTHER


def _props(name: str, *, load: bool) -> str:
    return f"/props?{urlencode({'model': name, 'autoload': int(load)})}"
