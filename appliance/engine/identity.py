"""Fingerprints of a model's files, quick enough to take at every load."""

import hashlib
from pathlib import Path

from appliance.engine.native import library
from appliance.engine.native.context import Shape

_SAMPLES = 256
_SAMPLE_BYTES = 2**14


def weights_fingerprint(files: list[Path]) -> bytes:
    """From samples of the contents, so that a task resumes on a copy of its model."""
    digest = hashlib.blake2b(digest_size=16)
    for path in files:
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()


def cache_format(files: list[Path], weights: bytes, shape: Shape) -> str:
    """Stricter, because a cache is cheap to lose: any write to a file counts as a change."""
    written = [path.stat().st_mtime_ns for path in files]
    facts = (weights, written, library.build(), shape.kv_type, shape.on_gpu)
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()
