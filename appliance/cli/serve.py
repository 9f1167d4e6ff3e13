"""`lmsp serve`: puts the service together and runs it until it is told to stop."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable, Mapping
from functools import partial

import uvloop

from appliance import __version__
from appliance.api import create_app
from appliance.backends.contract import Backend, Puller, Vault
from appliance.cli.banner import show_code
from appliance.cli.logs import start_logging
from appliance.config import Settings, load_settings
from appliance.core import Core
from appliance.network.network import Network
from appliance.store import open_store

log = logging.getLogger(__name__)

Backends = Callable[[Settings, Vault], tuple[Mapping[str, Backend], Puller]]


def configured_backends(settings: Settings, vault: Vault) -> tuple[Mapping[str, Backend], Puller]:
    from appliance.backends.llama import LlamaBackend

    local = LlamaBackend(settings, vault)
    if not settings.upstreams:
        return {"local": local}, local
    from appliance.backends.upstream import upstream_backends

    return {"local": local, **upstream_backends(settings.upstreams)}, local


def serve(backends: Backends = configured_backends) -> None:
    settings = load_settings()
    start_logging(settings.log_format)
    uvloop.run(_serve(settings, backends))


async def _serve(settings: Settings, backends: Backends) -> None:
    stop = asyncio.Event()
    async with open_store(settings) as store:
        core = Core(settings, store, *backends(settings, store.database.cipher))

        def begin_to_stop() -> None:
            core.stop()
            stop.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, begin_to_stop)
        network = Network(settings, store.service_id, store.secrets)
        network.on_change = core.pairing.show_again
        await network.open()
        async with core.running(partial(show_code, settings, network)):
            app = create_app(core, network)
            # What start-up made lasts; a full collection need not walk it in mid-answer.
            gc.freeze()
            facts = {"version": __version__, "id": store.service_id, "port": settings.port}
            log.info("serving", extra={"facts": facts})
            await network.serve(app, stop)
    log.info("stopped")
