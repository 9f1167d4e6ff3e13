"""A step's threads are pinned only while it takes every processor."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from appliance.engine.native.context import Context, Shape
from appliance.engine.scheduling.threads import Threads
from tests.support.needs import require


def pinned_threads():
    places = (os.sched_getaffinity(int(task.name)) for task in Path("/proc/self/task").iterdir())
    return sorted(min(place) for place in places if len(place) == 1)


def test_helpers_are_pinned_and_set_free_again_and_the_caller_never_stays_pinned(tiny, monkeypatch):
    processors = sorted(os.sched_getaffinity(0))
    require(len(processors) > 1, "two processors")

    def steps():
        context = Context(tiny("llama"), Shape(256, 1, 8, 8, len(processors)))
        for position, count in enumerate((len(processors), 1)):
            monkeypatch.setattr(Threads, "count", lambda self, now, count=count: count)
            context.add(0, position, [1], outputs=1)
            context.compute()
            yield pinned_threads()
        context.close()

    # OpenMP's helpers end with the thread that started them.
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(list, steps()).result() == [processors[1:], []]
