"""Caps the memory that the bodies and earlier turns of all unfinished work take together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydantic import ByteSize

from appliance.protocol.errors import Problem

# A request up to this size is never refused, so that large ones cannot shut out a chat. The limit
# on connections bounds what these take.
_SMALL_BYTES = 256 * 2**10

Reserve = Callable[[int], None]


class RequestMemory:
    def __init__(self, limit: ByteSize) -> None:
        self._limit = limit
        self._used = 0

    @contextmanager
    def share(self, *, accepted: bool = False) -> Iterator[Reserve]:
        """One request's part. The function adds bytes to it, or raises if others fill the limit.

        A task that has been `accepted` counts against others, but is not refused any more.
        """
        held = 0

        def reserve(size: int) -> None:
            nonlocal held
            others = self._used - held
            if not accepted and held + size > _SMALL_BYTES and others >= self._limit:
                # Giving its part up at once lets the others that are still arriving through.
                self._used, held = others, 0
                raise Problem(
                    "rate_limited",
                    f"Unfinished requests and tasks hold {self._limit.human_readable()}, which is "
                    "the limit (limits.request_memory). Send this large request again later.",
                    retry_after=5,
                )
            held += size
            self._used += size

        try:
            yield reserve
        finally:
            self._used -= held
