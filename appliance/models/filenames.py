"""What the name of a GGUF file says by convention."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath

_PART = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5})")
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:ud-)?(?:[it]?q[0-9](?:_[a-z0-9]{1,3})*|(?:bf|fp?)(?:16|32)|(?:mx|nv)fp4(?:_moe)?)"
    r"(?![a-z0-9])"
)


@dataclass
class FileSet:
    """One GGUF file, or the parts that a large one was split into."""

    stem: str
    """In lower case, without the part's number."""
    expected: int
    parts: dict[int, str] = field(default_factory=dict)

    @property
    def paths(self) -> list[str]:
        return [self.parts[number] for number in sorted(self.parts)]

    @property
    def complete(self) -> bool:
        return sorted(self.parts) == list(range(1, self.expected + 1))


def is_gguf(path: str) -> bool:
    return path.lower().endswith(".gguf")


def file_sets(paths: Iterable[str]) -> list[FileSet]:
    sets: dict[tuple[PurePosixPath, str, int], FileSet] = {}
    for path in paths:
        file = PurePosixPath(path)
        part = _PART.fullmatch(file.stem)
        stem, number, count = (part[1], int(part[2]), int(part[3])) if part else (file.stem, 1, 1)
        key = file.parent, stem if part else file.name, count
        sets.setdefault(key, FileSet(stem.lower(), count)).parts[number] = path
    return list(sets.values())


def quantization_in(stem: str) -> str | None:
    found: list[str] = _QUANTIZATION.findall(stem.lower())
    return found[-1] if found else None


def is_projector(stem: str) -> bool:
    return "mmproj" in stem.lower()


def family_of(stem: str) -> str:
    """What a model's quantisations and its projector have in common. `mmproj-f16` has nothing."""
    words = re.split(r"[\W_]+", _QUANTIZATION.sub("", stem.lower()))
    return "".join(word for word in words if word not in {"mmproj", "model", "ggml", "gguf"})
