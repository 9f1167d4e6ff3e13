"""Looks at files that may never answer, as on a hung network mount."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Semaphore, Thread
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_CHECK_SECONDS = 2
_orders: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
_idle_threads = Semaphore(0)


class Checks(Generic[T]):
    """Each subject holds at most one thread, and nobody waits for it past its deadline."""

    def __init__(self) -> None:
        self._begun: dict[object, tuple[asyncio.Future[T], float]] = {}

    async def run(self, subject: object, check: Callable[[], T]) -> asyncio.Future[T]:
        """The check, which may be an earlier one, and is not done if it is late."""
        if subject not in self._begun or self._begun[subject][0].done():
            self._begun[subject] = _in_a_daemon_thread(check), time.monotonic() + _CHECK_SECONDS
        future, deadline = self._begun[subject]
        await asyncio.wait([future], timeout=deadline - time.monotonic())
        return future


def _in_a_daemon_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """An executor's threads would be used up by a hung mount, and would hold up the exit.

    They are used again, as every request makes a check and starting one takes longer than that.
    """
    result: Future[T] = Future()
    future = asyncio.wrap_future(result)
    if not _idle_threads.acquire(blocking=False):
        Thread(target=_serve, daemon=True).start()
    _orders.put((work, result))
    return future


def _serve() -> None:
    while True:
        work, result = _orders.get()
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)
        _idle_threads.release()
