"""Finding a service from a laptop, pairing with it, and leaving it."""

from typing import TYPE_CHECKING, Annotated

import typer

from appliance.cli.output import note, print_json, print_table, say
from appliance.cli.target import AsJson, Service, Url

if TYPE_CHECKING:
    from appliance.client import Found, Keyring, Offer

Fingerprint = Annotated[
    str | None,
    typer.Option(
        "--fingerprint", metavar="FP", help="With a code: compare with this, and do not ask."
    ),
]


def discover(
    url: Url = None,
    seconds: Annotated[
        float | None, typer.Option("--timeout", min=0, help="Seconds to listen for mDNS.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find services, and show by which way."""
    import asyncio

    from appliance.client import Keyring, discovery

    found = asyncio.run(
        discovery.discover(url, discovery.LISTING_SECONDS if seconds is None else seconds)
    )
    if url and not any(service.way == "address" for service in found):
        note(f"No service answers at {url}.")
    paired = {pairing.service_id for pairing in Keyring.default().all()}
    if as_json:
        print_json([_facts(service, service.id in paired) for service in found])
    elif found:
        print_table(
            ["NAME", "ID", "ADDRESS", "FOUND BY", "PAIRED"],
            (
                [one.name, one.id, one.address, one.way, "yes" if one.id in paired else "no"]
                for one in found
            ),
        )
    else:
        note(_NOTHING_FOUND)


_NOTHING_FOUND = (
    "No service was found. One on another machine needs lan.enabled and lan.announce, or give its "
    "address with --url."
)


def connect(
    invitation: Annotated[
        str, typer.Argument(metavar="LINK|CODE", help="From the log or `lmsp pair`.")
    ],
    name: Annotated[
        str | None,
        typer.Option("--name", help="What the box calls this device. By default its host name."),
    ] = None,
    fingerprint: Fingerprint = None,
    url: Url = None,
    service: Annotated[
        str | None,
        typer.Option("--service", metavar="NAME", help="With a code: which of those found."),
    ] = None,
) -> None:
    """Pair this machine with a service."""
    import asyncio

    offer, code = vetted(invitation, fingerprint, url, service)
    pairing = asyncio.run(offer.accept(code, name))
    device = pairing.device
    say(f"Paired with {pairing.service_name} as {device.name} ({device.role}). Try `lmsp chat`.")


def disconnect(
    service: Service = None,
    forget: Annotated[
        bool, typer.Option("--forget", help="Only delete the tokens here, for a box that is gone.")
    ] = False,
) -> None:
    """Revoke this machine's tokens, and forget the service."""
    import asyncio

    from appliance.client import Keyring

    keyrings = [Keyring.default(), Keyring.default("bridge")]
    chosen = (keyrings[0] if keyrings[0].all() else keyrings[1]).choose(service)
    for keyring in reversed(keyrings):
        if not forget and keyring.get(chosen.service_id):
            asyncio.run(_revoke_self(keyring, chosen.service_id))
        keyring.forget(chosen.service_id)
    say(f"Disconnected from {chosen.service_name}.")


async def _revoke_self(keyring: "Keyring", service_id: str) -> None:
    from appliance import client
    from appliance.protocol.errors import Problem

    try:
        async with await client.connect(service_id, keyring=keyring) as paired:
            await paired.revoke()
    except client.Unreachable as fault:
        raise client.Unreachable(f"{fault} If it is gone for good, add --forget.") from None
    except Problem as problem:
        if problem.code != "invalid_token":
            raise


def vetted(
    invitation: str, fingerprint: str | None, url: str | None, service: str | None
) -> tuple["Offer", str]:
    """The service that may be sent the code, on a link's word or on the user's, and the code."""
    import asyncio

    from appliance.client import Untrusted, discovery, pairing

    if "/" in invitation:
        link = pairing.parse_link(invitation)
        offer, code = asyncio.run(pairing.examine_link(link, url)), link.code
    else:
        found = _only(asyncio.run(discovery.discover(url)), service)
        offer, code = asyncio.run(pairing.examine(found)), invitation
        if fingerprint is None and not _is_this_machine(offer, url):
            _confirm(offer)
    if fingerprint is not None and pairing.bare_fingerprint(fingerprint) != offer.fingerprint:
        raise Untrusted(f"{offer.service.address} has another fingerprint. The code was not sent.")
    return offer, code


def _only(found: list["Found"], wanted: str | None) -> "Found":
    from appliance.client import Unreachable
    from appliance.protocol.errors import Problem

    if wanted:
        found = [
            one for one in found if wanted.casefold() in {one.id.casefold(), one.name.casefold()}
        ]
    if not found:
        raise Unreachable(_NOTHING_FOUND)
    # Of the addresses that claim one id, the fingerprint shows whether the first is honest.
    rivals = {one.id: one for one in reversed(found) if one.way == found[0].way}
    if len(rivals) > 1:
        choices = ", ".join(f"{one.name} at {one.address}" for one in rivals.values())
        raise Problem("invalid_request", f"Choose with --service or --url: {choices}.")
    return found[0]


def _is_this_machine(offer: "Offer", url: str | None) -> bool:
    """Whether the service that the user meant is on loopback, where there is nothing to compare."""
    from urllib.parse import urlsplit

    from appliance.client.trust import is_loopback

    hosts = offer.trust.host, urlsplit(offer.service.address).hostname or ""
    meant = offer.service.way == ("address" if url else "loopback")
    return meant and not offer.trust.tls and all(map(is_loopback, hosts))


def _confirm(offer: "Offer") -> None:
    from appliance.client import Untrusted

    service, trust = offer.service, offer.trust
    note(f"Found {service.name} ({service.id}) at {service.address}.")
    if offer.fingerprint:
        note(f"Fingerprint: {offer.fingerprint}")
        question = "Is that the fingerprint in the box's log, or from `lmsp pair`?"
    elif trust.tls:
        note(f"Its certificate is valid for {trust.host}.")
        question = "Is that the name of your box?"
    else:
        note(f"It uses no encryption: others on the way to {trust.host} can read the token.")
        question = "Pair all the same?"
    if not typer.confirm(question, err=True):
        raise Untrusted("The code was not sent.")


def _facts(service: "Found", paired: bool) -> dict[str, object]:
    return {
        "id": service.id,
        "name": service.name,
        "address": service.address,
        "way": service.way,
        "paired": paired,
        "description": service.description,
    }
