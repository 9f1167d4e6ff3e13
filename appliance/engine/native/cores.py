"""Where the threads of a step run, and how many there are."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_int, c_uint, c_void_p

import llama_cpp

from appliance.engine.native import library
from appliance.engine.native.library import function
from appliance.engine.scheduling.threads import Threads

_Task = CFUNCTYPE(None, c_void_p)


class Cores:
    """While a step takes every processor, its threads are pinned, one to each.

    After a pause the kernel may wake them all on one, where they spin for each other until it moves
    them, some 10 ms later. A step that leaves processors over is placed by the kernel.
    """

    def __init__(self, context: llama_cpp.llama_context_p, threads: int) -> None:
        self._context = context
        self._threads = Threads(threads)
        self._count = threads
        # Other builds start their threads anew for each step, or keep OpenMP out of reach.
        can_pin = sys.platform == "linux" and library.has("GOMP_parallel")
        self._processors = sorted(os.sched_getaffinity(0)) if can_pin else []
        self._pinned = False

    @contextmanager
    def step(self) -> Iterator[None]:
        began, used = time.monotonic(), time.process_time()
        count = self._threads.count(began)
        if count != self._count:
            self._count = count
            llama_cpp.llama_set_n_threads(self._context, count, count)
        if self._pinned != (1 < count == len(self._processors)):
            self._pinned = not self._pinned
            self._place_helpers()
        if self._pinned:
            os.sched_setaffinity(0, self._processors[:1])
        yield
        if self._pinned:  # The threads that this one starts would inherit its place.
            os.sched_setaffinity(0, self._processors)
        ended = time.monotonic()
        self._threads.note(ended, ended - began, time.process_time() - used)

    def _place_helpers(self) -> None:
        """The sandbox lets a thread place only itself, so OpenMP has each of its own do so."""
        number = function("omp_get_thread_num", c_int)

        def place(_: int) -> None:
            own = self._pinned and number() > 0
            os.sched_setaffinity(0, [self._processors[number()]] if own else self._processors)

        run = function("GOMP_parallel", None, _Task, c_void_p, c_uint, c_uint)
        run(_Task(place), None, len(self._processors), 0)
