"""Samples what the service holds, and tells whether that grows."""

from contextlib import suppress
from dataclasses import dataclass
from statistics import median

MIB = 2**20
# By the last word of a gauge's name: how far the last third may lie above the middle third.
_ALLOWED = {"memory": 4, "descriptors": 2, "threads": 2, "store": 0.25, "log": 4, "cache": 4}


@dataclass(frozen=True)
class Trend:
    name: str
    thirds: tuple[float, float, float]
    """The median of each third of the run. In the first, the caches and the store fill."""
    peak: float

    @property
    def grows(self):
        return self.thirds[2] - self.thirds[1] > _ALLOWED[self.name.split()[-1]]


def sample(processes, state_dir):
    """Memory and disk in MiB."""
    readings = {}
    for name, process in processes.items():
        readings[f"{name} memory"] = process.memory_info().rss / MIB
        readings[f"{name} descriptors"] = process.num_fds()
        readings[f"{name} threads"] = process.num_threads()
    # SQLite's log saws between nothing and 4 MiB, which would hide the store's own growth.
    disk = dict.fromkeys(("disk store", "disk log", "disk cache"), 0)
    for path in state_dir.rglob("*"):
        in_cache = path.is_relative_to(state_dir / "cache")
        part = "cache" if in_cache else "log" if path.name.endswith("-wal") else "store"
        with suppress(FileNotFoundError):
            disk[f"disk {part}"] += path.stat().st_size / MIB if path.is_file() else 0
    return readings | disk


def trends(samples):
    third = len(samples) // 3
    parts = samples[:third], samples[third:-third], samples[-third:]
    return [
        Trend(
            name,
            tuple(median(each[name] for each in part) for part in parts),
            max(each[name] for each in samples),
        )
        for name in samples[0]
    ]
