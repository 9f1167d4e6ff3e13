"""The box as a whole."""

from quart import Response

from appliance.api.bodies import reply
from appliance.api.context import call, core
from appliance.api.lmsp.openapi import document
from appliance.api.lmsp.routing import PREFIX, route
from appliance.api.service import identity
from appliance.protocol.errors import Problem
from appliance.protocol.status import BackupRequest, ServiceStatus
from appliance.store.maintenance import backup


@route("GET /openapi.json", access="open", media="application/json")
async def get_openapi() -> Response:
    """This document."""
    return reply(document() | {"servers": [{"url": call().visitor.base_url + PREFIX}]})


@route("GET /status", access="admin")
async def get_status() -> ServiceStatus:
    """Load, speed, network and backends at a glance."""
    return ServiceStatus(
        service=identity(),
        started_at=core().started_at,
        devices=len(core().devices.all()),
        load=core().metrics.load(),
        network=call().network.status(),
        backends={name: backend.status() for name, backend in core().backends.items()},
    )


@route("POST /backup", access="admin", media="application/octet-stream")
async def create_backup(body: BackupRequest) -> Response:
    """The store, encrypted under a passphrase. Only over the owner's socket."""
    if not call().visitor.owner:
        raise Problem(
            "admin_required",
            "A backup holds every device's conversations, so no token may fetch one. "
            "Run `lmsp backup` on the box.",
        )
    chunks = backup(core().settings, core().store.database.cipher, body.passphrase)
    return Response(chunks, content_type="application/octet-stream")
