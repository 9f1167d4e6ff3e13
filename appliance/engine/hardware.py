"""The processors that a worker may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from appliance.engine.native import library


def default_threads(root: Path = Path("/")) -> int:
    """A thread that must share a core, or that the cgroup throttles, holds up all the others."""
    limits = [psutil.cpu_count(logical=False) or math.inf, most_threads(), *_quotas(root)]
    return max(1, math.floor(min(limits)))


def most_threads() -> int:
    """Whatever the owner asks for: two on one processor would take seconds for every step."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _quotas(root: Path) -> Iterator[float]:
    """In cores. A parent's limit binds too, and a container may see its own group as the top."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota.isdigit():
                    yield int(quota) / int(period)


def why_no_gpu() -> str:
    """The cause and its fix, for when llama.cpp has found none."""
    backends = library.gpu_backends()
    nodes = [*Path("/dev").glob("nvidia[0-9]*"), *Path("/dev/dri").glob("renderD*")]
    said = " ".join(line for line in library.start_gpus() if "fail" in line or "No dev" in line)
    if not backends:
        cause = "This build of llama.cpp has no GPU backend. Use the CUDA or the Vulkan image"
    elif not nodes:
        cause = (
            "No GPU is visible here. Give a container --device nvidia.com/gpu=all for NVIDIA, or "
            "--device /dev/dri for AMD and Intel, and check that the host's driver is loaded"
        )
    elif not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        cause = (
            f"User {os.getuid()} may not open {nodes[0]}. Add its group, with --group-add "
            "keep-groups or --group-add GID for a container"
        )
    else:
        cause = (
            f"The {' or '.join(backends)} driver gives no GPU. After an NVIDIA driver update, run "
            "`nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml` on the host"
        )
    detail = f" llama.cpp said: {said[:300]}" if said else ""
    return f'{cause}, or set engine.device = "cpu".{detail}'
