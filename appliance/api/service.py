"""The routes about the service itself, outside any interface."""

from quart import Blueprint, Response

from appliance import __version__
from appliance.api.bodies import reply
from appliance.api.context import call, core
from appliance.dialects import ollama
from appliance.protocol.description import (
    DESCRIPTION_PATH,
    LMSP_VERSION,
    Authentication,
    Description,
    Interface,
    ServiceCapabilities,
    ServiceIdentity,
)
from appliance.protocol.errors import Problem

blueprint = Blueprint("service", __name__)


def identity() -> ServiceIdentity:
    return ServiceIdentity(
        id=core().store.service_id, name=core().settings.name, version=__version__
    )


@blueprint.get(f"/{DESCRIPTION_PATH}")
async def description() -> Response:
    base = call().visitor.base_url
    return reply(
        Description(
            protocol="lmsp",
            versions=[LMSP_VERSION],
            service=identity(),
            interfaces=[
                Interface(kind="lmsp", version=LMSP_VERSION, url=f"{base}/lmsp/v1"),
                Interface(kind="openai", version="responses+chat", url=f"{base}/v1"),
                Interface(kind="ollama", version=ollama.VERSION, url=base),
            ],
            capabilities=ServiceCapabilities(
                streaming=True,
                tasks=True,
                event_resume=True,
                conversations=True,
                model_management=True,
            ),
            authentication=Authentication(pairing_url=f"{base}/lmsp/v1/pair"),
            openapi=f"{base}/lmsp/v1/openapi.json",
        )
    )


@blueprint.get("/healthz")
async def health() -> Response:
    return Response("ok\n", content_type="text/plain")


@blueprint.get("/metrics")
async def metrics() -> Response:
    return Response(core().metrics.prometheus(), content_type="text/plain; version=0.0.4")


@blueprint.get("/authority.crt")
async def authority() -> Response:
    pem = call().network.authority_pem
    if pem is None:
        raise Problem("not_found", "The appliance's own certificate authority is not in use.")
    return Response(pem, content_type="application/x-x509-ca-cert")
