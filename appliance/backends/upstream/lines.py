"""Cuts a stream into lines, at line feeds only: JSON may hold Unicode's other line ends."""

from appliance.dialects.openai.outgoing.pieces import unreadable

# Ollama sends a tool call, which may be a whole file, in one line.
MAX_LINE = 16 * 2**20


class Lines:
    def __init__(self, limit: int = MAX_LINE) -> None:
        self._limit = limit
        self._rest = bytearray()

    def decode(self, data: bytes) -> list[bytes]:
        *lines, tail = data.split(b"\n")
        if lines and self._rest:
            lines[0] = self.flush() + lines[0]
        self._rest += tail
        if max(map(len, (self._rest, *lines))) > self._limit:
            raise unreadable(f"a line of more than {self._limit} bytes")
        return lines

    def flush(self) -> bytes:
        rest = bytes(self._rest)
        self._rest.clear()
        return rest
