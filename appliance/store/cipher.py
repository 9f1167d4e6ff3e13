"""AES-GCM for single records, each bound to the place where it belongs."""

import os
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

_NONCE_BYTES = 12


class Cipher:
    def __init__(self, key: bytes) -> None:
        self._aes = AESGCM(key)

    @classmethod
    def from_secret(cls, secret: bytes) -> Self:
        """For the contents of a key file, which are random already."""
        return cls(HKDF(SHA256(), 32, salt=None, info=b"lmsp store").derive(secret))

    @classmethod
    def from_passphrase(cls, passphrase: bytes, salt: bytes) -> Self:
        return cls(Scrypt(salt, 32, n=2**17, r=8, p=1).derive(passphrase))

    def seal(self, plain: bytes | memoryview, place: str) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._aes.encrypt(nonce, plain, place.encode())

    def unseal(self, sealed: bytes | memoryview, place: str) -> bytes:
        view = memoryview(sealed)
        try:
            return self._aes.decrypt(view[:_NONCE_BYTES], view[_NONCE_BYTES:], place.encode())
        except InvalidTag:
            raise ValueError("the record is damaged, moved or under another key") from None
