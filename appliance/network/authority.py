"""The appliance's own authority, and which of its certificates a client is shown.

A device holds the authority's certificate as it was when the device took it, and one name outside
those constraints voids a whole server certificate. So the main certificate has only the hosts that
every edition of the authority has permitted, and a host added later gets a certificate to itself.
"""

import ssl
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Protocol

from cryptography import x509
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from pydantic import BaseModel

from appliance.network import issuing
from appliance.network.peers import as_address
from appliance.network.tls import server_context
from appliance.network.urls import LOOPBACK_HOSTS
from appliance.protocol.base import JsonObject, now

_SECRET = "authority"
_MAIN = ""
_RENEW_BEFORE = timedelta(days=30)


class Secrets(Protocol):
    async def get(self, name: str) -> bytes | None: ...

    async def put(self, name: str, value: bytes, /) -> None: ...


class _Record(BaseModel):
    """Certificates are kept with the keys, so that their fingerprints outlast a restart."""

    authority_key: bytes
    server_key: bytes
    authority: bytes = b""
    permitted: set[str] = set()
    always_permitted: set[str]
    leaves: dict[str, bytes] = {}
    """By the hosts that each holds."""


class OwnAuthority:
    def __init__(self, secrets: Secrets, label: str, hosts: Sequence[str], record: _Record) -> None:
        self._secrets = secrets
        self._label = label
        self._given = hosts
        self._record = record
        self._leaves: dict[str, x509.Certificate] = {}
        self._contexts: dict[str, ssl.SSLContext] = {}
        self.hosts: list[str] = []
        permitted = _constrained(hosts)
        if permitted != record.permitted:
            authority = issuing.issue_authority(_key(record.authority_key), label, permitted)
            record.authority = authority.public_bytes(Encoding.PEM)
            record.permitted = permitted
            record.always_permitted &= permitted
        self.authority_pem = record.authority
        self._authority = x509.load_pem_x509_certificate(record.authority)
        self.fingerprint = issuing.key_fingerprint(self._authority)

    @classmethod
    async def open(cls, secrets: Secrets, label: str, hosts: Sequence[str]) -> "OwnAuthority":
        """`hosts` are the box's names, and any addresses that the owner has listed."""
        if stored := await secrets.get(_SECRET):
            return cls(secrets, label, hosts, _Record.model_validate_json(stored))
        record = _Record(
            authority_key=_new_key(), server_key=_new_key(), always_permitted=_constrained(hosts)
        )
        return cls(secrets, label, hosts, record)

    async def refresh(self, addresses: Sequence[str]) -> None:
        private = filter(issuing.is_private, addresses)
        # A link that holds an address works with no name service. One that the owner listed may be
        # all that leads here, as to a container with published ports.
        listed = filter(as_address, self._given)
        hosts = list(dict.fromkeys([*listed, *private, *self._given, *LOOPBACK_HOSTS]))
        moment = now()
        if hosts == self.hosts and all(_is_fresh(each, moment) for each in self._leaves.values()):
            return
        later = self._record.permitted - self._record.always_permitted
        groups = {_MAIN: set(hosts) - later} | {host: {host} for host in later}
        self._leaves = {name: self._leaf(group, moment) for name, group in groups.items()}
        pems = {name: leaf.public_bytes(Encoding.PEM) for name, leaf in self._leaves.items()}
        self._contexts = {
            name: server_context(pems[name], self._record.server_key) for name in pems
        }
        for context in self._contexts.values():
            context.sni_callback = self._choose_by_name
        self.hosts = hosts
        self._record.leaves = {_joined(groups[name]): pems[name] for name in pems}
        await self._secrets.put(_SECRET, self._record.model_dump_json().encode())

    def _leaf(self, hosts: set[str], moment: datetime) -> x509.Certificate:
        if stored := self._record.leaves.get(_joined(hosts)):
            leaf = x509.load_pem_x509_certificate(stored)
            if _is_fresh(leaf, moment):
                return leaf
        keys = _key(self._record.server_key), _key(self._record.authority_key)
        return issuing.issue_leaf(*keys, self._label, hosts, moment)

    def context_for(self, local_address: str) -> ssl.SSLContext:
        """A client that connects to an address names no host, so the socket has to tell."""
        return self._contexts.get(local_address, self._contexts[_MAIN])

    def _choose_by_name(
        self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: ssl.SSLContext
    ) -> None:
        if name:
            connection.context = self.context_for(name.lower())

    def notes(self) -> list[str]:
        return [
            f"Authority key (fp), which `lmsp connect` shows: {self.fingerprint}",
            f"SHA-256 of the authority, to trust it: {issuing.shown_fingerprint(self._authority)}",
            *(
                f"SHA-256 of the certificate{name and f' of {name}'}, in a browser's warning: "
                + issuing.shown_fingerprint(leaf)
                for name, leaf in sorted(self._leaves.items())
            ),
        ]

    def status(self) -> JsonObject:
        return {
            "source": "authority",
            "hosts": self.hosts,
            "expires_at": self._leaves[_MAIN].not_valid_after_utc.isoformat(),
            "sha256": issuing.shown_fingerprint(self._leaves[_MAIN]),
            "authority_sha256": issuing.shown_fingerprint(self._authority),
            "fp": self.fingerprint,
        }


def _constrained(hosts: Sequence[str]) -> set[str]:
    """The hosts that an authority has to list one by one."""
    return {host for host in (*hosts, *LOOPBACK_HOSTS) if not issuing.is_private(host)}


def _joined(hosts: set[str]) -> str:
    return " ".join(sorted(hosts))


def _is_fresh(leaf: x509.Certificate, moment: datetime) -> bool:
    return leaf.not_valid_before_utc <= moment < leaf.not_valid_after_utc - _RENEW_BEFORE


def _new_key() -> bytes:
    return issuing.new_key().private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _key(pem: bytes) -> issuing.Key:
    key = load_pem_private_key(pem, password=None)
    assert isinstance(key, issuing.Key)
    return key
