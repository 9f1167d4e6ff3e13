"""Finding an LMSP service, pairing with it and using it. See docs/library.md."""

from appliance.client.client import Client, connect
from appliance.client.description import Found
from appliance.client.discovery import discover
from appliance.client.errors import Unreachable, Untrusted
from appliance.client.keyring import Keyring, Pairing
from appliance.client.pairing import Offer, examine, pair

__all__ = [
    "Client",
    "Found",
    "Keyring",
    "Offer",
    "Pairing",
    "Unreachable",
    "Untrusted",
    "connect",
    "discover",
    "examine",
    "pair",
]
