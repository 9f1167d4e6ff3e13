"""A step's threads: how many there are, where they run, and that they rest and end."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from appliance.engine.native import library, pool
from appliance.engine.native.context import Context, Shape
from appliance.engine.scheduling.threads import Threads
from tests.support.needs import require
from tests.support.service import wait_until

PROCESSORS = sorted(os.sched_getaffinity(0))


def all_threads():
    return {int(task.name) for task in Path("/proc/self/task").iterdir()}


def is_asleep(thread):
    return Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(") ")[2][0] == "S"


@pytest.fixture
def context(tiny, request):
    require(len(PROCESSORS) > 1, "two processors")
    require(not library.has("GOMP_parallel"), "llama.cpp as scripts/setup compiles it")
    shape = Shape(256, 1, 8, 8, len(PROCESSORS), **getattr(request, "param", {}))
    with closing(Context(tiny("llama"), shape)) as made:
        yield made


def step(context):
    """Returns its logits, and the threads that it started."""
    before = all_threads()
    context.clear()
    context.add(0, 0, [1], outputs=1)
    context.compute()
    return context.logits(0).tolist(), all_threads() - before


def test_helpers_are_pinned_and_end_when_given_up_and_the_caller_stays_free(context, monkeypatch):
    for _ in range(2):
        monkeypatch.setattr(Threads, "count", lambda self, now: len(PROCESSORS))
        together, helpers = step(context)
        assert sorted(map(sorted, map(os.sched_getaffinity, helpers))) == [
            [processor] for processor in PROCESSORS[1:]
        ]
        assert sorted(os.sched_getaffinity(0)) == PROCESSORS

        monkeypatch.setattr(Threads, "count", lambda self, now: 1)
        assert step(context) == (pytest.approx(together, abs=1e-4), set())
        wait_until(lambda helpers=helpers: not helpers & all_threads(), "the helpers' end")


@pytest.mark.parametrize("context", [{"on_gpu": True}], indirect=True)
def test_helpers_do_not_spin_while_a_gpu_does_all_the_work(context, monkeypatch):
    monkeypatch.setattr(pool, "_POLLING", 2**31)
    _, helpers = step(context)
    assert helpers
    wait_until(lambda: all(map(is_asleep, helpers)), "the helpers' sleep")


@pytest.mark.parametrize("context", [{}, {"on_gpu": True, "divided": True}], indirect=True)
def test_helpers_that_would_spin_for_hours_rest_and_then_work_again(context, monkeypatch):
    monkeypatch.setattr(pool, "_POLLING", 2**31)
    monkeypatch.setattr(Threads, "count", lambda self, now: len(PROCESSORS))
    first, helpers = step(context)
    assert helpers
    assert not any(map(is_asleep, helpers))
    context.rest()
    wait_until(lambda: all(map(is_asleep, helpers)), "the helpers' sleep")
    assert step(context) == (first, set())
