"""Pulled models on the volume: one folder each, which appears and goes by a rename."""

import errno
import os
import shutil
import time
from collections.abc import Container
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from appliance.files import sync, write_durably
from appliance.models.plan import Plan
from appliance.protocol.errors import Problem

_RECEIPT = "pulled.json"
_ABANDONED_SECONDS = 7 * 86400


class Receipt(Struct, frozen=True):
    """Lies beside the files, so that a copy of the volume keeps its names."""

    id: str
    aliases: tuple[str, ...]
    model_file: str
    sources: dict[str, str]
    """The hub's digest of each file that was fetched."""


def receipt_in(folder: Path) -> Receipt | None:
    try:
        return msgspec.json.decode((folder / _RECEIPT).read_bytes(), type=Receipt)
    except (OSError, ValueError):
        return None


def volume_problem(error: OSError, volume: Path) -> Problem:
    if error.errno in {errno.ENOSPC, errno.EDQUOT}:
        return Problem("disk_full", f"{volume} is full. Make room there and try again.")
    return Problem(
        "model_read_only",
        f"Cannot write to {volume} as uid {os.getuid()}: {error.strerror}. Mount it writable and "
        "owned by that user; in Podman the options are :U, and :Z under SELinux.",
    )


class PulledModels:
    def __init__(self, volume: Path) -> None:
        self._finished = volume / "pulled"
        self._unfinished = volume / ".unfinished"
        self._discarded = self._unfinished / "discarded"

    def folder(self, plan: Plan) -> Path:
        return self._finished / plan.key

    def workspace(self, plan: Plan) -> Path:
        """Outlasts a break, and is on the volume so that a rename moves it."""
        return self._unfinished / plan.key

    def is_current(self, plan: Plan) -> bool:
        receipt = receipt_in(self.folder(plan))
        if receipt is None or receipt.sources != plan.digests:
            return False
        sizes = {path.name: path.stat().st_size for path in self.folder(plan).iterdir()}
        return bool(plan.architecture) or all(
            sizes.get(name) == file.size for name, file in plan.files.items()
        )

    def publish(self, plan: Plan, model_file: Path) -> None:
        """Move the folder of a finished model into place, instead of an earlier version."""
        staged = model_file.parent
        earlier = receipt_in(self.folder(plan))
        model = earlier.id if earlier else self._free_id(plan)
        aliases = earlier.aliases if earlier else ()
        for path in staged.iterdir():
            sync(path)
        _write(staged, Receipt(model, aliases, model_file.name, plan.digests))
        self._finished.mkdir(exist_ok=True)
        if self.folder(plan).exists():
            self._set_aside(self.folder(plan))
        staged.rename(self.folder(plan))
        sync(self._finished)
        self.remove(self.workspace(plan))

    def give_names(self, plan: Plan, names: list[str]) -> None:
        """A name stands for one model: the one that was last pulled by it."""
        spelled = {name.lower(): name for name in names}
        for folder, receipt in self._receipts().items():
            aliases = [alias for alias in receipt.aliases if alias.lower() not in spelled]
            if folder == self.folder(plan):
                aliases += [name for key, name in spelled.items() if key != receipt.id]
            if set(aliases) != set(receipt.aliases):
                _write(folder, replace(receipt, aliases=tuple(aliases)))

    def remove(self, folder: Path) -> None:
        self._set_aside(folder)
        shutil.rmtree(self._discarded)

    def drop_abandoned(self, running: Container[str]) -> None:
        """Nothing lists a pull that was given up, so nobody would free its space."""
        for workspace in self._unfinished.glob("*"):
            written = max(path.stat().st_mtime for path in (workspace, *workspace.rglob("*")))
            if workspace.name not in running and time.time() - written > _ABANDONED_SECONDS:
                shutil.rmtree(workspace)

    def _set_aside(self, folder: Path) -> None:
        self._discarded.mkdir(parents=True, exist_ok=True)
        folder.rename(self._discarded / os.urandom(8).hex())

    def _receipts(self) -> dict[Path, Receipt]:
        return {folder: got for folder in self._finished.glob("*") if (got := receipt_in(folder))}

    def _free_id(self, plan: Plan) -> str:
        """Two owners may publish one name. The second keeps its owner in its id."""
        full = f"{plan.repository}:{plan.tag}".lower()
        short = full.partition("/")[2]
        return full if any(got.id == short for got in self._receipts().values()) else short


def _write(folder: Path, receipt: Receipt) -> None:
    write_durably(folder / _RECEIPT, msgspec.json.format(msgspec.json.encode(receipt)))
