"""Idle conversations on disk: encrypted, bounded in size and age, and harmless when damaged.

A file is a row of sealed pieces, each behind its length: the entry, then the worker's chunks.
"""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from appliance.backends.contract import Vault
from appliance.config import Settings
from appliance.engine.messages import CHUNK_BYTES, LENGTH, Saved

log = logging.getLogger(__name__)

_MOST_FILES = 512
_LONGEST_PIECE = 16 * CHUNK_BYTES
# The store shares the volume, and its writes matter more.
_LEFT_FREE = 2**30


class DiskCache:
    """One for all models. Every method blocks, so call it in a thread."""

    def __init__(self, settings: Settings, vault: Vault) -> None:
        self.limit = int(settings.engine.disk_cache)
        self._folder = settings.cache_dir
        self._seconds = min(settings.engine.disk_cache_days, settings.retention_days) * 86400
        self._vault = vault

    def entries(self, cache_format: str) -> list[Saved]:
        """Oldest first."""
        found = []
        for path in self.trim():
            if path.name.startswith(_digest(cache_format)) and path.suffix == ".kv":
                with suppress(StopIteration, msgspec.DecodeError):
                    found.append(msgspec.msgpack.decode(next(self._pieces(path)), type=Saved))
        return found

    def read(self, cache_format: str, entry: Saved) -> Generator[bytes, None, None]:
        """The chunks. They end early where the file is damaged or gone."""
        pieces = self._pieces(self._path(cache_format, entry))
        next(pieces, None)
        yield from pieces

    def create(self, cache_format: str, entry: Saved) -> "Draft":
        """Raises `OSError` if there is no room."""
        path = self._path(cache_format, entry)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if entry.size > self.limit:
            raise OSError("it is larger than engine.disk_cache")
        self.trim(entry.size)
        if shutil.disk_usage(self._folder).free < entry.size + _LEFT_FREE:
            raise OSError("the disk is nearly full")
        path.parent.mkdir(exist_ok=True)
        draft = Draft(path, self._vault)
        draft.append(msgspec.msgpack.encode(entry))
        return draft

    def missing(self, cache_format: str, entries: list[Saved]) -> list[str]:
        """The keys of those that are gone."""
        return [entry.key for entry in entries if not self._path(cache_format, entry).exists()]

    def remove(self, cache_format: str, entry: Saved) -> None:
        self._path(cache_format, entry).unlink(missing_ok=True)

    def forget(self, owner: str) -> None:
        """Erase a device's conversations with every model, those being written too."""
        for path in (self._folder / _digest(owner)).glob("*"):
            path.unlink(missing_ok=True)

    def trim(self, room: int = 0) -> list[Path]:
        """Delete what is too old or too much. Returns the rest, oldest first."""
        files = []
        for path in self._folder.glob("*/*"):
            with suppress(OSError):
                facts = path.stat()
                files.append((facts.st_mtime, facts.st_size, path))
        kept: list[Path] = []
        for written, size, path in sorted(files, reverse=True):
            room += size
            if (
                room > self.limit
                or len(kept) >= _MOST_FILES
                or time.time() - written > self._seconds
            ):
                with suppress(OSError):
                    path.unlink()
            else:
                kept.append(path)
        return kept[::-1]

    def _path(self, cache_format: str, entry: Saved) -> Path:
        """A worker's words become digests, so that it cannot name a path."""
        name = f"{_digest(cache_format)}-{_digest(entry.key)}.kv"
        return self._folder / _digest(entry.owner) / name

    def _pieces(self, path: Path) -> Generator[bytes, None, None]:
        try:
            with path.open("rb") as file:
                index = 0
                while header := file.read(LENGTH.size):
                    (length,) = LENGTH.unpack(header.ljust(LENGTH.size))
                    sealed = file.read(min(length, _LONGEST_PIECE))
                    yield self._vault.unseal(sealed, _place(path, index))
                    index += 1
        except FileNotFoundError:
            pass
        except (OSError, ValueError):
            log.warning("Dropped a damaged file from the prompt cache.")
            with suppress(OSError):
                path.unlink()


class Draft:
    """A file being written. It needs no fsync: a torn one fails to decrypt, and is dropped."""

    def __init__(self, path: Path, vault: Vault) -> None:
        self._path = path
        self._partial = path.with_suffix(".part")
        self._vault = vault
        self._file: BinaryIO = self._partial.open("wb")
        self._pieces = 0

    def append(self, piece: bytes) -> None:
        sealed = self._vault.seal(piece, _place(self._path, self._pieces))
        self._file.writelines((LENGTH.pack(len(sealed)), sealed))
        self._pieces += 1

    def publish(self, used_at: float) -> None:
        """Its age counts from `used_at`. Raises `OSError` if its owner was forgotten meanwhile."""
        self._file.close()
        os.utime(self._partial, (used_at, used_at))
        self._partial.replace(self._path)

    def discard(self) -> None:
        """Has no effect after `publish`."""
        self._partial.unlink(missing_ok=True)
        with suppress(OSError):
            self._file.close()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _place(path: Path, index: int) -> str:
    return f"cache/{path.parent.name}/{path.name}/{index}"
