"""Other runtimes, reached over HTTP, as backends."""

from collections.abc import Iterable

from appliance.backends.contract import Backend
from appliance.backends.upstream.backend import UpstreamBackend
from appliance.backends.upstream.link import Link
from appliance.backends.upstream.ollama import Ollama
from appliance.backends.upstream.openai import OpenAI
from appliance.config.upstreams import UpstreamSettings


def upstream_backends(upstreams: Iterable[UpstreamSettings]) -> dict[str, Backend]:
    """By name. Raises `Fatal` for a key or an authority that cannot be read. Makes no request."""
    return {settings.name: _backend(settings) for settings in upstreams}


def _backend(settings: UpstreamSettings) -> Backend:
    link = Link(settings)
    runtime = Ollama(settings, link) if settings.kind == "ollama" else OpenAI(settings, link)
    return UpstreamBackend(settings, link, runtime)
