"""An upstream's embeddings in the form that the contract promises."""

import math
import struct
from collections.abc import Sequence

from appliance.dialects.openai.outgoing.pieces import unreadable
from appliance.protocol.errors import Problem


def packed(vectors: Sequence[Sequence[float]], count: int, dimensions: int | None) -> list[bytes]:
    """Cut and scaled here, since servers differ in whether they do either."""
    lengths = set(map(len, vectors))
    if len(vectors) != count or len(lengths) != 1:
        raise unreadable("vectors that do not match the inputs")
    (length,) = lengths
    if dimensions and dimensions > length:
        detail = f"dimensions is {dimensions}, but this model's vectors have only {length}."
        raise Problem("invalid_request", detail, param="dimensions")
    return [_unit(vector[:dimensions]) for vector in vectors]


def _unit(vector: Sequence[float]) -> bytes:
    norm = math.hypot(*vector)
    if not 0 < norm < math.inf:
        raise unreadable("a vector that has no direction")
    return struct.pack(f"<{len(vector)}f", *(value / norm for value in vector))
