"""What goes into the authority's certificate, and into the server certificates that it signs."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from ipaddress import ip_network

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from appliance.config.lan import PRIVATE_NETWORKS
from appliance.network.peers import as_address, within

Key = ec.EllipticCurvePrivateKey

_ALWAYS_PERMITTED = (*PRIVATE_NETWORKS, ip_network("127.0.0.1"), ip_network("::1"))
# Fixed, because a box with no clock battery may make its authority in 1970.
_AUTHORITY_VALID = (datetime(2020, 1, 1, tzinfo=UTC), datetime(2120, 1, 1, tzinfo=UTC))
# The strictest clients refuse a server certificate that lasts more than 398 days.
_LIFETIME = timedelta(days=397)
_CLOCK_SKEW = timedelta(days=1)


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def is_private(host: str) -> bool:
    """Every authority permits such an address, whichever names it was made for."""
    address = as_address(host)
    return address is not None and within(address, _ALWAYS_PERMITTED)


def key_fingerprint(certificate: x509.Certificate) -> str:
    """A pairing link's `fp`. It outlasts the certificate, which changes with the names."""
    key = certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return sha256(key).hexdigest()


def shown_fingerprint(certificate: x509.Certificate) -> str:
    """What a browser or a phone shows as the certificate's SHA-256 fingerprint."""
    return certificate.fingerprint(hashes.SHA256()).hex(":").upper()


def issue_authority(key: Key, label: str, hosts: Collection[str]) -> x509.Certificate:
    """An authority that can vouch for `hosts` and private addresses, as TLS servers only."""
    subject = _subject(f"{label} authority")
    permitted: list[x509.GeneralName] = [x509.IPAddress(each) for each in _ALWAYS_PERMITTED]
    permitted += [
        x509.IPAddress(ip_network(host)) if as_address(host) else x509.DNSName(host)
        for host in sorted(hosts)
    ]
    return (
        _certificate(key, subject, *_AUTHORITY_VALID, is_authority=True)
        .issuer_name(subject)
        .add_extension(x509.NameConstraints(permitted, None), critical=True)
        .sign(key, hashes.SHA256())
    )


def issue_leaf(
    key: Key, authority_key: Key, label: str, hosts: Collection[str], now: datetime
) -> x509.Certificate:
    names = [
        x509.IPAddress(address) if (address := as_address(host)) else x509.DNSName(host)
        for host in sorted(hosts)
    ]
    start = now - _CLOCK_SKEW
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
    return (
        _certificate(key, _subject(f"{label} server"), start, start + _LIFETIME, is_authority=False)
        .issuer_name(_subject(f"{label} authority"))
        .add_extension(signer, critical=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .sign(authority_key, hashes.SHA256())
    )


def _subject(name: str) -> x509.Name:
    # The space matters: a common name that looks like a host is held to the constraints too.
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _certificate(
    key: Key, subject: x509.Name, start: datetime, end: datetime, *, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(usage, critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )
