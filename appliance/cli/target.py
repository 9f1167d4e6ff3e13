"""Which service a command talks to."""

import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

if TYPE_CHECKING:
    from appliance.client import Client

T = TypeVar("T")

Url = Annotated[
    str | None,
    typer.Option("--url", envvar="LMSP_URL", metavar="ADDRESS", help="The service's address."),
]
Service = Annotated[
    str | None, typer.Option("--service", metavar="NAME", help="A paired service's name or id.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


async def reach(url: str | None = None, service: str | None = None) -> "Client":
    """The service that was named, or else the one that runs here, or else the paired one."""
    from appliance.client import Client, Keyring, connect
    from appliance.config import load_settings

    # A variable and never an option, which other users could read in the list of processes.
    token = os.environ.get("LMSP_TOKEN")
    if not (url or service):
        settings = load_settings()
        if settings.admin_socket.exists() or not Keyring.default().all():
            if not token:
                return Client.local(settings.admin_socket)
            url = f"127.0.0.1:{settings.port}"
    return await connect(service, address=url, token=token)


def run(
    work: Callable[["Client"], Awaitable[T]], url: str | None = None, service: str | None = None
) -> T:
    import asyncio

    async def session() -> T:
        async with await reach(url, service) as client:
            return await work(client)

    return asyncio.run(session())
