"""A model as the hub publishes it: JSON files and safetensors in one folder."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from gguf import GGMLQuantizationType, dequantize
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

T = TypeVar("T")

_BYTES_PER_VALUE = {"F32": 4, "F16": 2, "BF16": 2}
_VALUES_PER_SLICE = 2**22


class Unconvertible(Exception):
    """The message completes "It cannot be converted: ..."."""

    def __init__(self, reason: str) -> None:
        # It may quote a file, at any length and with half of a surrogate pair.
        super().__init__(reason.encode(errors="replace")[:400].decode(errors="ignore"))


@contextmanager
def blaming(files: str) -> Iterator[None]:
    """The `gguf` library checks nothing that it reads, and fails in many ways."""
    try:
        yield
    except (Unconvertible, OSError):
        raise
    except Exception as error:
        raise Unconvertible(f"something is wrong with its {files} ({error!r})") from None


@dataclass(frozen=True)
class Weights:
    """One tensor, read a slice at a time so that a model larger than memory converts."""

    shape: tuple[int, ...]
    kind: GGMLQuantizationType
    rows: NDArray[np.uint8]
    row_order: NDArray[np.intp] | None = None

    @classmethod
    def computed(cls, values: NDArray[np.float32]) -> "Weights":
        return cls(values.shape, GGMLQuantizationType.F32, values.view(np.uint8).reshape(-1, 4))

    def slices(self) -> Iterator[NDArray[np.float32]]:
        step = max(1, _VALUES_PER_SLICE // prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            part = slice(start, start + step)
            raw = self.rows[part if self.row_order is None else self.row_order[part]]
            yield dequantize(np.asarray(raw), self.kind)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read(self, name: str, shape: type[T]) -> T:
        try:
            text = (self.folder / name).read_bytes().removeprefix(BOM_UTF8)
            return msgspec.json.decode(text, type=shape)
        except OSError as error:
            raise Unconvertible(f"it has no {name} ({error.strerror})") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Unconvertible(f"its {name} is not as expected ({error})") from None

    def tensors(self) -> dict[str, LocalTensor]:
        tensors: dict[str, LocalTensor] = {}
        for shard in sorted(self.folder.glob("*.safetensors")):
            with blaming(shard.name):
                tensors |= SafetensorsLocal(shard).tensors
        return tensors


def weights_of(name: str, tensor: LocalTensor) -> Weights:
    if tensor.dtype not in _BYTES_PER_VALUE:
        raise Unconvertible(f"{name} is stored as {tensor.dtype}, so it is quantised already")
    size = prod(tensor.shape) * _BYTES_PER_VALUE[tensor.dtype]
    if not (tensor.shape and 0 < size == tensor.data_range.size):
        raise Unconvertible(f"the size of {name} does not match its shape")
    place = tensor.data_range
    if place.offset + size > place.filename.stat().st_size:
        raise Unconvertible(f"its {place.filename.name} is cut short")
    rows = tensor.mmap_bytes().reshape(tensor.shape[0], -1)
    return Weights(tensor.shape, GGMLQuantizationType[tensor.dtype], rows)
