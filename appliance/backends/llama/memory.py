"""How much main memory loaded models may take together."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

# For the gateway's growth, inspections and the page cache that everything else needs.
_RESERVE = 128 * 2**20
# By version of cgroups: the limits, the usage, and the prefix of the totals in `memory.stat`.
_V2 = ("memory.max", "memory.high"), "memory.current", ""
_V1 = ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"


def main_memory() -> int:
    """What would be free if no model were loaded, on the machine and under the cgroup's limits."""
    free = min([psutil.virtual_memory().available, *free_in_cgroups(Path("/"))])
    return max(0, free + _held_by_workers() - _RESERVE)


def free_in_cgroups(root: Path) -> Iterator[int]:
    """The room under each limit that applies to this process. `root` is the file system's."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limits, usage, totals = _V1 if controllers else _V2
        group = PurePosixPath(path.lstrip("/"))
        # A parent's limit binds too, and a container may see its own group as the top.
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            texts = [text for name in limits for text in _lines(folder / name)]
            if numbers := [int(text) for text in texts if text != "max"]:
                yield min(numbers) - int((folder / usage).read_text()) + _cached(folder, totals)


def _cached(folder: Path, prefix: str) -> int:
    counts = dict(line.split() for line in _lines(folder / "memory.stat"))
    return sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def _lines(path: Path) -> list[str]:
    """Which of these files exist depends on the system and on the level in the tree."""
    return path.read_text().splitlines() if path.exists() else []


def _held_by_workers() -> int:
    held = 0
    for worker in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            memory = worker.memory_info()
            held += memory.rss - getattr(memory, "shared", 0)  # Only Linux tells the two apart.
    return held
