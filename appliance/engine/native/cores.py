"""Where the threads of a step run, and how many there are."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import llama_cpp

from appliance.engine.native.pool import Pool
from appliance.engine.scheduling.threads import Threads


class Cores:
    """While a step takes every processor, its threads are pinned, one to each.

    After a pause the kernel may wake them all on one, where they spin for each other until it moves
    them, some 10 ms later. A step that leaves processors over is placed by the kernel.
    """

    def __init__(
        self, context: llama_cpp.llama_context_p, threads: int, on_gpu: bool, divided: bool
    ) -> None:
        self._context = context
        self._threads = Threads(threads)
        self._on_gpu = on_gpu
        self._spins = divided or not on_gpu
        self._rested = False
        can_pin = sys.platform == "linux" and not on_gpu
        self._processors = sorted(os.sched_getaffinity(0)) if can_pin else []
        self._pools: list[Pool] = []
        """The last is in use. llama.cpp lets go of an earlier one only in its next step."""

    @contextmanager
    def step(self) -> Iterator[None]:
        count = self._threads.count(time.monotonic())
        pinned = 1 < count == len(self._processors)
        if not self._pools or count != self._pools[-1].threads:
            self._start_pool(count, pinned)
        began, used = time.monotonic(), time.process_time()
        if pinned:
            os.sched_setaffinity(0, self._processors[:1])
        try:
            yield
        finally:
            if pinned:  # The threads that this one starts would inherit its place.
                os.sched_setaffinity(0, self._processors)
        ended = time.monotonic()
        # The threads of a GPU's host sleep by design, which would look like a shortage of cores.
        if not self._on_gpu:
            self._threads.note(ended, ended - began, time.process_time() - used, self._rested)
        self._rested = False
        while len(self._pools) > 1:
            self._pools.pop(0).close()

    def rest(self) -> None:
        self._rested = True
        for pool in self._pools:
            pool.rest()

    def close(self) -> None:
        """After the context."""
        while self._pools:
            self._pools.pop().close()

    def _start_pool(self, count: int, pinned: bool) -> None:
        """One of just this size, as a helper that sits out a step would still spin."""

        def place(number: int) -> None:
            own = pinned and number > 0
            os.sched_setaffinity(0, [self._processors[number]] if own else self._processors)

        self._pools.append(pool := Pool(self._context, count, self._spins))
        if self._processors:  # The sandbox lets a thread place only itself.
            pool.on_each(place)
