"""An appliance's own authority. Slow to import, so only pairing does, and only when it runs."""

import httpx2
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding

from appliance.client.description import anonymous, read_document
from appliance.client.errors import Untrusted
from appliance.network.issuing import key_fingerprint


async def fetch_authority(interface: httpx2.URL) -> tuple[str, str]:
    """The certificate in PEM, and its key's fingerprint, which the caller has to check."""
    url = interface.join("/authority.crt")
    async with anonymous() as http:
        document = await read_document(http, url)
    try:
        certificate = x509.load_pem_x509_certificate(document)
        # The fingerprint covers only the key. The signature ties the dates and the limits to it.
        certificate.verify_directly_issued_by(certificate)
        # Written out again, so that no second certificate in the file is trusted along with it.
        return certificate.public_bytes(Encoding.PEM).decode(), key_fingerprint(certificate)
    except (ValueError, TypeError, x509.InvalidVersion, InvalidSignature, UnsupportedAlgorithm):
        raise Untrusted(f"{url} is not an authority's certificate.") from None
