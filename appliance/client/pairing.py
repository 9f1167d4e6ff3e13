"""Trading a code for a token. The code is a secret too, and goes only where the token would."""

import socket
from contextlib import aclosing, suppress
from dataclasses import dataclass

import httpx2

from appliance.client.description import Found, normalise_address
from appliance.client.discovery import Search
from appliance.client.errors import Unreachable, Untrusted, losing_connection, parsed, refusal
from appliance.client.keyring import Keyring, Pairing
from appliance.client.trust import Trust
from appliance.protocol.base import validate
from appliance.protocol.devices import Paired, PairRequest
from appliance.protocol.errors import Problem
from appliance.protocol.pairing import PairingLink


@dataclass(frozen=True)
class Offer:
    """A service that has been sent nothing yet, and the trust that pairing with it would record."""

    service: Found
    trust: Trust
    fingerprint: str | None = None
    """Of the authority that would be pinned. The user must compare it with the box's log."""

    async def accept(
        self, code: str, device_name: str | None = None, keyring: Keyring | None = None
    ) -> Pairing:
        keyring = keyring or Keyring.default()
        pairing = await self.redeem(code, device_name or socket.gethostname(), keyring)
        keyring.save(pairing)
        return pairing

    async def redeem(self, code: str, device_name: str, keyring: Keyring) -> Pairing:
        """As `accept`, for a caller that saves the pairing in `keyring` itself."""
        keyring.prepare()
        await self._spare(keyring.get(self.service.id))
        url = self.service.description.authentication.pairing_url
        if url is None:
            raise Problem("unsupported", f"{self.service.name} does not offer pairing.")
        body = validate(PairRequest, {"code": code.strip(), "device_name": device_name})
        async with self.trust.http() as http:
            with losing_connection():
                reply = await http.post(
                    self.service.resolve(url), json=body.model_dump(), timeout=30
                )
        if not reply.is_success:
            raise refusal(reply)
        paired = parsed(Paired, reply)
        if paired.service_id != self.service.id:
            await self._spare(keyring.get(paired.service_id))
        return Pairing(
            # Over the proved connection, so unlike the description's it is the service's own word.
            service_id=paired.service_id,
            service_name=self.service.name,
            token=paired.token,
            device=paired.device,
            trust=self.trust,
            last_seen=self.service.address,
        )

    async def _spare(self, earlier: Pairing | None) -> None:
        """Any service can claim an id, and so could take the place of the one that is pinned."""
        if earlier and earlier.trust.tls:
            try:
                await earlier.trust.prove(self.service)
            except Untrusted as fault:
                raise Untrusted(
                    f"{self.service.address} claims the id of {earlier.service_name}, which is "
                    f"paired already. {fault} If the box itself has changed, run `lmsp disconnect "
                    "--forget` first."
                ) from None


async def examine(service: Found) -> Offer:
    """For pairing with a bare code. Nothing vouches for the result until the user has."""
    url = service.interface("lmsp")
    if url.scheme == "https":
        # A service behind a proxy, or with its owner's certificate, has no authority in use.
        with suppress(Unreachable):
            return await _proved(await _under_own_authority(service))
    elif service.address.startswith("https:"):
        raise Untrusted(f"{service.address} leads to {url}, which is not HTTPS.")
    return await _proved(Offer(service, Trust.of(url)))


async def examine_link(link: PairingLink, address: str | None = None) -> Offer:
    """The service that a link vouches for, at its address or wherever it has gone since."""
    base = normalise_address(link.base)
    search = Search(address and normalise_address(address), link.service_id, base)
    async with aclosing(search.results()) as results:
        async for service in results:
            try:
                return await _held_to(link, httpx2.URL(base), service)
            except Problem as fault:
                search.faults.append(fault.detail)
    faults = " ".join(dict.fromkeys(search.faults))
    raise Unreachable(f"Cannot find the service of this link, so its code was not sent. {faults}")


async def pair(
    link: str, device_name: str | None = None, keyring: Keyring | None = None
) -> Pairing:
    """Pair with the service of a link, and remember it."""
    invitation = parse_link(link)
    return await (await examine_link(invitation)).accept(invitation.code, device_name, keyring)


def parse_link(link: str) -> PairingLink:
    try:
        return PairingLink.parse(link)
    except ValueError as error:
        raise Problem(
            "invalid_request", f"Cannot read the link: {error}. In a shell, put it in quotes."
        ) from None


def bare_fingerprint(typed: str) -> str:
    return "".join(filter(str.isalnum, typed)).lower()


async def _held_to(link: PairingLink, base: httpx2.URL, service: Found) -> Offer:
    if link.fingerprint is None:
        return await _proved(Offer(service, Trust.of(base)))
    offer = await _under_own_authority(service)
    if offer.fingerprint != bare_fingerprint(link.fingerprint):
        raise Untrusted(
            f"The authority of {service.address} does not match the link's fingerprint."
        )
    return await _proved(offer)


async def _under_own_authority(service: Found) -> Offer:
    from appliance.client.authority import fetch_authority

    url = service.interface("lmsp")
    pem, fingerprint = await fetch_authority(url)
    return Offer(service, Trust(host=url.raw_host.decode(), tls=True, authority=pem), fingerprint)


async def _proved(offer: Offer) -> Offer:
    await offer.trust.prove(offer.service)
    return offer
