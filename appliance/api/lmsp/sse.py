"""LMSP's events as server-sent events."""

from itertools import count

from appliance.protocol.errors import Problem
from appliance.protocol.events import Event


class NumberedEvents:
    """For a task, whose events come with their ids."""

    def encode(self, numbered: tuple[int, Event], /) -> bytes:
        number, event = numbered
        return f"id: {number}\nevent: {event.type}\ndata: {event.model_dump_json()}\n\n".encode()

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def fail(self, problem: Problem, /) -> bytes:
        """Only the core ends a stream with an event. A follower takes this as a lost connection."""
        return f": {problem.code}\n\n".encode()


class CountedEvents:
    """For a plain request."""

    def __init__(self) -> None:
        self._numbers = count(1)
        self._numbered = NumberedEvents()
        self.keep_alive = self._numbered.keep_alive
        self.fail = self._numbered.fail

    def encode(self, event: Event, /) -> bytes:
        return self._numbered.encode((next(self._numbers), event))
