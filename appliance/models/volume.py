"""What lies in the model folders, told from names and sizes alone."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

from appliance.models.filenames import FileSet, file_sets, is_gguf
from appliance.models.pulled import Receipt, receipt_in

_OTHER_FORMATS = {".bin", ".ggml", ".onnx", ".pt", ".pth", ".safetensors"}
_FORMAT_SUFFIX = re.compile(r"[-_.]gguf(?=:)")


@dataclass(frozen=True)
class File:
    path: Path
    size: int = 0
    modified_ns: int = 0
    inode: int = 0
    fault: str | None = None

    @classmethod
    def at(cls, path: Path) -> "File":
        try:
            status = path.stat()
        except OSError as error:
            return cls(path, fault=f"It cannot be opened: {error.strerror}.")
        fault = None
        if not stat.S_ISREG(status.st_mode):
            fault = "It is not a regular file."
        elif not os.access(path, os.R_OK):
            fault = f"The service, which runs as uid {os.getuid()}, may not read it."
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ino, fault)

    @property
    def stamp(self) -> str:
        """Changes when the content does, and survives a rename."""
        return f"{self.inode}-{self.size}-{self.modified_ns}"


@dataclass(frozen=True)
class Found:
    """A model or a projector; which of the two, only inspection can say."""

    id: str
    stem: str
    files: tuple[File, ...]
    read_only: bool
    fault: str | None = None
    receipt: Receipt | None = None

    @property
    def folder(self) -> Path:
        return self.files[0].path.parent

    @property
    def aliases(self) -> tuple[str, ...]:
        if not self.receipt:
            return ()
        # Most repositories' names end in `-GGUF`, which nobody thinks of as the model's.
        plain = _FORMAT_SUFFIX.sub("", self.id)
        shorter = (plain, plain.rsplit(":", 1)[0]) if plain != self.id else ()
        return *self.receipt.aliases, *shorter

    @property
    def names(self) -> tuple[str, ...]:
        return self.id, self.id.rsplit(":", 1)[0], *self.aliases


def scan(volume: Path, read_only: Sequence[Path]) -> list[Found]:
    return merged(walk(root, read_only) for root in (volume, *read_only))


def merged(walks: Iterable[Iterable[Found]]) -> list[Found]:
    """Each file once, though the folders may overlap. It touches no disk."""
    found: dict[Path, Found] = {}
    for entry in chain.from_iterable(walks):
        found.setdefault(entry.files[0].path, entry)
    return _with_distinct_ids(list(found.values()))


def walk(root: Path, read_only: Sequence[Path]) -> Iterator[Found]:
    seen: set[str] = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        # Hidden names are unfinished downloads and copies, and what macOS leaves beside a file.
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths = [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
        sets = file_sets(str(path) for path in paths if is_gguf(path.name))
        # A link to a folder leads out of the volume, where nothing is ours to delete.
        linked = not Path(real).is_relative_to(root.resolve())
        protected = linked or any(Path(folder).is_relative_to(other) for other in read_only)
        receipt = receipt_in(Path(folder)) if sets else None
        for files in sets:
            yield _found(files, protected, receipt)
        if Path(folder) == root and not protected:
            yield from (_foreign(path) for path in paths if path.suffix.lower() in _OTHER_FORMATS)


def _found(named: FileSet, read_only: bool, receipt: Receipt | None) -> Found:
    files = tuple(File.at(Path(path)) for path in named.paths)
    fault = next((file.fault for file in files if file.fault), None)
    if not named.complete:
        fault = f"It is split into {named.expected} files, and {len(files)} of them are here."
    if not named.paths[0].isprintable():
        fault = "Its path holds a control character or is not UTF-8. Rename it."
    if receipt and files[0].path.name != receipt.model_file:
        receipt = None
    model = receipt.id if receipt else _printable(named.stem)
    return Found(model, named.stem, files, read_only, fault, receipt)


def _foreign(path: Path) -> Found:
    """Weights that somebody dropped in and will look for in the list."""
    fault = "It is not a GGUF file. Use a GGUF build of the model, or `lmsp pull` it."
    name = _printable(path.name.lower())
    return Found(name, name, (File.at(path),), read_only=False, fault=fault)


def _with_distinct_ids(found: list[Found]) -> list[Found]:
    """Of several files with one name, the first keeps it and the others get their folder's too."""
    named: dict[str, Found] = {}
    for entry in sorted(found, key=lambda entry: entry.receipt is None):
        model, numbers = entry.id, count(2)
        longer = f"{_printable(entry.folder.name.lower())}/{entry.id}"
        while model in named:
            model = f"{longer}-{next(numbers)}" if longer in named else longer
        named[model] = replace(entry, id=model)
    return list(named.values())


def _printable(name: str) -> str:
    return "".join(character if character.isprintable() else "_" for character in name)
