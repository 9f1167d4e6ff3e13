"""`lmsp bridge`."""

from typing import Annotated

import typer

from appliance.cli.joining import Fingerprint, vetted
from appliance.cli.target import Service, Url

_OLLAMA_PORT = 11434


def bridge(
    invitation: Annotated[
        str | None,
        typer.Argument(metavar="[LINK|CODE]", help="Pairs the bridge. An admin needs none."),
    ] = None,
    port: Annotated[
        int, typer.Option("--port", min=1, max=65535, help="On loopback.")
    ] = _OLLAMA_PORT,
    allow_origins: Annotated[
        list[str] | None,
        typer.Option(
            "--allow-origin", metavar="ORIGIN", help="A page that may use it. Repeatable."
        ),
    ] = None,
    fingerprint: Fingerprint = None,
    url: Url = None,
    service: Service = None,
) -> None:
    """Serve the box's OpenAI and Ollama APIs here, with no token."""
    import asyncio

    from appliance.cli import bridging

    # First, so that a port in use costs no code.
    listeners = bridging.listen(port)
    if invitation:
        pairing = asyncio.run(bridging.pair(*vetted(invitation, fingerprint, url, service)))
    else:
        pairing = asyncio.run(bridging.own_pairing(url, service))
    asyncio.run(bridging.serve(pairing, url, listeners, allow_origins or []))
