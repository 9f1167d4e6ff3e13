"""A worker's end of the pipe to the gateway. It starts no thread, so it may precede the sandbox."""

import os
import sys
import threading
import traceback
from typing import TypeVar

import msgspec

from appliance.engine.messages import LENGTH, Failed, frame
from appliance.engine.native.parent import die_with_parent
from appliance.protocol.errors import Problem

T = TypeVar("T")


class Pipe:
    def __init__(self) -> None:
        """Takes over standard input and output, and the reporting of uncaught exceptions."""
        die_with_parent()
        self._incoming = os.fdopen(os.dup(0), "rb")
        self._outgoing = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # What a library prints must not land among the messages.
        self._sending = threading.Lock()
        sys.excepthook = lambda kind, error, trace: _crash(error)
        threading.excepthook = lambda failure: _crash(failure.exc_value or Exception())

    def receive(self, decoder: msgspec.msgpack.Decoder[T]) -> T:
        """Waits for a message. Ends the process if the gateway has gone."""
        header = self._incoming.read(LENGTH.size)
        if len(header) < LENGTH.size:
            os._exit(0)
        return decoder.decode(self._incoming.read(*LENGTH.unpack(header)))

    def send(self, *messages: msgspec.Struct) -> None:
        """From any thread. Messages sent together wake the gateway once."""
        data = b"".join(map(frame, messages))
        with self._sending:
            self._outgoing.write(data)
            self._outgoing.flush()


def failure(error: Exception, job: int = 0) -> Failed:
    if isinstance(error, Problem):
        return Failed.of(error, job)
    detail = f"The engine failed on this request ({describe(error)}). Please report it."
    return Failed("internal_error", detail, job=job)


def describe(error: BaseException) -> str:
    """Its type and place. Its text may quote a prompt, and so stays out of every log."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = ", ".join(f"{each.filename.rpartition('/')[2]}:{each.lineno}" for each in frames)
    return f"{type(error).__name__} at {places}"


def _crash(error: BaseException) -> None:
    print(describe(error), file=sys.stderr, flush=True)
    os._exit(1)
