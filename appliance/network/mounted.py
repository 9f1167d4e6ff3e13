"""A certificate that the owner provides, read again whenever its files change."""

import logging
import os
import ssl
from codecs import BOM_UTF8
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509

from appliance.network.issuing import shown_fingerprint
from appliance.network.tls import server_context
from appliance.protocol.base import JsonObject, now
from appliance.protocol.errors import Fatal

log = logging.getLogger(__name__)


class MountedCertificate:
    authority_pem = None
    fingerprint = None

    def __init__(self, certificate_file: Path, key_file: Path, listed: Sequence[str]) -> None:
        self._certificate_file = certificate_file
        self._key_file = key_file
        self._listed = listed
        self._fault: str | None = None
        self._contents = self._read()
        self._load()

    async def refresh(self, addresses: Sequence[str]) -> None:
        """A renewal writes two files, so a pair that does not work is waited out."""
        try:
            if (contents := self._read()) != self._contents or self._fault:
                self._contents = contents
                self._load()
                self._fault = None
                log.info("Read the certificate %s again.", self._certificate_file)
        except Fatal as fault:
            if str(fault) != self._fault:
                log.warning("%s The earlier certificate stays in use.", fault)
            self._fault = str(fault)

    def _read(self) -> tuple[bytes, bytes]:
        return _read(self._certificate_file, "certificate_file"), _read(self._key_file, "key_file")

    def _load(self) -> None:
        chain, key = self._contents
        try:
            leaf = x509.load_pem_x509_certificates(chain)[0]
        except ValueError:
            raise Fatal(
                f"lan.certificate_file: {self._certificate_file} holds no PEM certificate. Give "
                "the server's certificate followed by its chain, such as fullchain.pem."
            ) from None
        try:
            context = server_context(chain, key)
        except ssl.SSLError as error:
            raise Fatal(
                f"lan.key_file: {self._key_file} does not work with {self._certificate_file} "
                f"({error.reason or 'not a PEM key'}). Give the private key of the first "
                "certificate in that file, as PEM with no passphrase."
            ) from None
        hosts = _hosts(leaf, self._listed)
        if not hosts:
            raise Fatal(
                f"lan.certificate_file: {self._certificate_file} names no host. For a wildcard "
                "certificate, add the box's name to lan.hosts. Otherwise get one with a subject "
                "alternative name."
            )
        self._leaf, self._context, self.hosts = leaf, context, hosts

    def context_for(self, local_address: str) -> ssl.SSLContext:
        return self._context

    def notes(self) -> list[str]:
        return [self._expiry] if self._expiry else []

    @property
    def _expiry(self) -> str | None:
        if self._leaf.not_valid_after_utc > now():
            return None
        return f"The certificate {self._certificate_file} has expired: renew it."

    def status(self) -> JsonObject:
        return {
            "source": "files",
            "hosts": self.hosts,
            "expires_at": self._leaf.not_valid_after_utc.isoformat(),
            "sha256": shown_fingerprint(self._leaf),
            "fault": self._fault or self._expiry,
        }


def _read(path: Path, setting: str) -> bytes:
    try:
        return path.read_bytes().removeprefix(BOM_UTF8)
    except OSError as error:
        raise Fatal(
            f"lan.{setting}: cannot read {path}: {error.strerror}. It must be a file that user "
            f"{os.getuid()} may read."
        ) from None


def _hosts(leaf: x509.Certificate, listed: Sequence[str]) -> list[str]:
    """The listed hosts that the certificate covers, and then those that it spells out."""
    try:
        names = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return []
    held = [name.lower() for name in names.get_values_for_type(x509.DNSName)]
    held += map(str, names.get_values_for_type(x509.IPAddress))
    covered = [host for host in listed if host in held or f"*.{host.partition('.')[2]}" in held]
    return list(dict.fromkeys([*covered, *(host for host in held if "*" not in host)]))
