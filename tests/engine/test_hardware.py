import os

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.engine.hardware import default_threads
from appliance.engine.offload import Weights, fit

V1 = "cpu,cpuacct/box/cpu.cfs"


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "600000 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/as/the/host/names/it", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/box", {f"{V1}_quota_us": "200000", f"{V1}_period_us": "100000"}, 2),
        ("3:cpu,cpuacct:/box", {f"{V1}_quota_us": "-1", f"{V1}_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_the_cgroups_limit(tmp_path, monkeypatch, membership, files, threads):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert default_threads(tmp_path) == threads


def weights(experts):
    tensors = {"token_embd.weight": 30, "output_norm.weight": 0}
    for layer in range(4):
        tensors |= {f"blk.{layer}.attn_q.weight": 10, f"blk.{layer}.ffn_up_exps.weight": experts}
    return Weights.of(tensors, layers=4)


@pytest.mark.parametrize(
    ("experts", "room", "layers", "experts_from"),
    [
        (0, 90, {1: 5}, 0),
        (0, 89, {1: 4}, 0),
        (0, 29, {}, 0),
        (100, 490, {1: 5}, 0),
        (100, 300, {1: 5}, 2),
        (100, 60, {1: 3}, 4),
    ],
)
def test_the_cache_is_reserved_and_experts_leave_the_gpu_first(experts, room, layers, experts_from):
    offload = fit(weights(experts), cache=20, rooms={1: room})
    assert (offload.layers, offload.experts_from) == (layers, experts_from)


@given(st.integers(0, 100), st.lists(st.integers(-10, 400), max_size=3))
def test_no_gpu_is_given_more_than_its_room(experts, rooms):
    offload = fit(weights(experts), cache=20, rooms=dict(enumerate(rooms)))
    sizes = [15 + experts * (layer >= offload.experts_from) for layer in range(4)] + [30]
    del sizes[: 5 - sum(offload.layers.values())]
    assert offload.size == sum(sizes)
    for handle, count in offload.layers.items():
        assert sum(sizes[:count]) <= rooms[handle]
        del sizes[:count]
