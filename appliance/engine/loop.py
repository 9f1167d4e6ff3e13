"""A worker's threads. One reads the pipe, a few prepare jobs, and the main one alone computes."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, NoReturn, Protocol, TypeVar

from msgspec.msgpack import Decoder

from appliance.engine.messages import (
    Cancel,
    Embed,
    Generate,
    Message,
    Output,
    Ping,
    Stop,
    ToWorker,
)
from appliance.engine.pipe import Pipe, failure
from appliance.protocol.errors import Problem

Request = TypeVar("Request", Generate, Embed)
Job = TypeVar("Job")
Job_contra = TypeVar("Job_contra", contravariant=True)

_PREPARERS = 4


class Runner(Protocol[Job_contra]):
    def add(self, job: Job_contra, /) -> None: ...

    def handle(self, message: Message) -> None: ...

    def work(self) -> float | None: ...


class Loop(Generic[Request, Job]):
    def __init__(
        self,
        pipe: Pipe,
        kind: type[Request],
        prepare: Callable[[Request], Job],
        runner: Runner[Job],
        interrupt: Callable[[bool], None],
    ) -> None:
        self._pipe = pipe
        self._kind: type[Request] = kind
        self._prepare: Callable[[Request], Job] = prepare
        self._runner = runner
        self._interrupt = interrupt
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._preparing: set[int] = set()
        self._stopped = False

    def run(self) -> NoReturn:
        # After a step, this is how long the main thread may wait for one that renders a template.
        sys.setswitchinterval(0.0005)
        threading.Thread(target=self._listen, daemon=True).start()
        wait: float | None = None
        while True:
            if wait != 0:
                with suppress(Empty):
                    self._inbox.get(timeout=wait)()
            self._interrupt(False)
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            wait = None if self._stopped else self._runner.work()

    def _listen(self) -> NoReturn:
        decoder: Decoder[ToWorker] = Decoder(ToWorker)
        preparers = ThreadPoolExecutor(_PREPARERS)
        while True:
            message = self._pipe.receive(decoder)
            if isinstance(message, Generate | Embed):
                self._preparing.add(message.job)
                preparers.submit(self._take, message)
                continue
            if isinstance(message, Cancel):
                self._preparing.discard(message.job)
            self._inbox.put(partial(self._handle, message))
            if isinstance(message, Cancel | Stop):
                self._interrupt(True)

    def _take(self, request: Generate | Embed) -> None:
        number = request.job
        if number not in self._preparing:
            return
        try:
            if not isinstance(request, self._kind):
                raise Problem("unsupported", "This model cannot do that. See its capabilities.")
            job = self._prepare(request)
        except Exception as error:
            self._preparing.discard(number)
            self._pipe.send(failure(error, number))
            return
        if isinstance(request, Generate):
            self._pipe.send(Output(number))
        self._inbox.put(partial(self._add, number, job))
        self._interrupt(True)

    def _add(self, number: int, job: Job) -> None:
        if number in self._preparing:
            self._preparing.discard(number)
            self._runner.add(job)

    def _handle(self, message: Message) -> None:
        self._runner.handle(message)
        self._stopped |= isinstance(message, Stop)
        if isinstance(message, Ping | Stop):
            self._pipe.send(message)
