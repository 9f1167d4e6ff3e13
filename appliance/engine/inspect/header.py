"""The header of a GGUF file, read without trusting any length or offset in it.

`gguf.GGUFReader` makes an array of every token, which takes seconds. This steps over them.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType

Value = int | float | bool | str | tuple[int | float | bool, ...]

_FORMATS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")
_MAX_ENTRIES = 2**16
_MAX_STRINGS = 2**22
_MAX_TEXT = 2**20
_MAX_KEPT_ARRAY = 1024  # One value a layer is kept; one a token is not.
_MAX_DIMENSIONS = 4


class Faulty(Exception):
    """The message is for the owner of the file."""


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Value]
    shapes: dict[str, tuple[int, ...]]

    def text(self, key: str) -> str | None:
        value = self.metadata.get(key)
        return value if isinstance(value, str) else None

    def numbers(self, key: str) -> list[int]:
        """A key may hold one count, or one for each layer."""
        value = self.metadata.get(key)
        values = value if isinstance(value, tuple) else (value,)
        return [int(count) for count in values if isinstance(count, int) and 0 <= count < 2**31]

    def number(self, key: str) -> int:
        return max(self.numbers(key), default=0)


def header_of(files: Sequence[str]) -> Header:
    """The first file's metadata, and the tensors of all."""
    header, *others = map(_header_in, map(Path, files))
    for other in others:
        header.shapes.update(other.shapes)
    return header


def _header_in(path: Path) -> Header:
    with path.open("rb") as file:
        if not file.peek(1):
            return read_header(b"")
        with mmap(file.fileno(), 0, access=ACCESS_READ) as data:
            return read_header(data)


def read_header(data: bytes | mmap) -> Header:
    if not b"GGUF".startswith(data[:4]):
        raise Faulty(f"It is not a GGUF file{_guess(data[:64])}.")
    cursor = _Cursor(data)
    _, version, tensor_count, key_count = cursor.take("4sIQQ")
    if version not in {2, 3}:
        raise Faulty("Its version or byte order of GGUF is not supported. Get a current build.")
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        raise _damaged("its header claims too many entries")
    pairs = [(cursor.text(), cursor.value()) for _ in range(key_count)]
    header = Header({key: value for key, value in pairs if value is not None}, {})
    end = 0
    for _ in range(tensor_count):
        name, (dimensions,) = cursor.text(), cursor.take("I")
        if dimensions > _MAX_DIMENSIONS:
            raise _damaged("a tensor has too many dimensions")
        header.shapes[name] = cursor.take(f"{dimensions}Q")
        kind, offset = cursor.take("IQ")
        # For a type that is newer than the library's table, only the start can be checked.
        block_values, block_bytes = GGML_QUANT_SIZES.get(kind, (1, 0))
        end = max(end, offset + prod(header.shapes[name]) // block_values * block_bytes)
    alignment = header.number("general.alignment") or GGUF_DEFAULT_ALIGNMENT
    needed = cursor.position + -cursor.position % alignment + end
    if end and needed > len(data):
        raise _incomplete(f"it has {len(data):,} of {needed:,} bytes")
    return header


class _Cursor:
    def __init__(self, data: bytes | mmap) -> None:
        self._data = data
        self.position = 0

    def take(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(
            f"<{layout}", self._data, self._skip(struct.calcsize(f"<{layout}"))
        )

    def text(self) -> str:
        (length,) = self.take("Q")
        start = self._skip(length)
        return self._data[start : start + min(length, _MAX_TEXT)].decode(errors="replace")

    def value(self) -> Value | None:
        (kind,) = self.take("I")
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            scalar: Value = self.take(_format(kind))[0]
            return scalar
        kind, count = self.take("IQ")
        if kind == GGUFValueType.STRING:
            self._skip_strings(count)
        elif count > _MAX_KEPT_ARRAY:
            self._skip(count * struct.calcsize(f"<{_format(kind)}"))
        else:
            return self.take(f"{count}{_format(kind)}")
        return None

    def _skip_strings(self, count: int) -> None:
        if count > _MAX_STRINGS:
            raise _damaged("its header claims too many tokens")
        for _ in range(count):
            self._skip(_LENGTH.unpack_from(self._data, self._skip(_LENGTH.size))[0])

    def _skip(self, size: int) -> int:
        start = self.position
        self.position += size
        if self.position > len(self._data):
            raise _incomplete("it ends within its header")
        return start


def _format(kind: GGUFValueType) -> str:
    if kind not in _FORMATS:
        raise _damaged("its header holds a value of an unknown type")
    return _FORMATS[kind]


def _guess(start: bytes) -> str:
    """The two things that people most often save in place of a model."""
    if start.startswith(b"version https://git-lfs"):
        return " but a Git LFS pointer to one"
    return " but a web page" if start.lstrip().startswith(b"<") else ""


def _damaged(cause: str) -> Faulty:
    return Faulty(f"It is damaged: {cause}. Copy or pull it again.")


def _incomplete(cause: str) -> Faulty:
    return Faulty(f"It is incomplete: {cause}. Unless it is still being copied, copy it again.")
