"""Showing a task's events as they come."""

import asyncio
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)
from rich.text import Text

from appliance.cli.output import note, safe_text, say
from appliance.cli.wrapping import Wrapper
from appliance.client import Client
from appliance.protocol.errors import Problem, ProblemDetails
from appliance.protocol.events import (
    Event,
    PullEnded,
    PullProgress,
    ReasoningDelta,
    ResponseEnded,
    TextDelta,
    ToolCalled,
)
from appliance.protocol.responses import Response
from appliance.protocol.tasks import Task

_CANCEL_SECONDS = 3


async def show(client: Client, task: Task) -> Response | None:
    """Follow a task to its end. One that does not complete raises its problem."""
    if task.kind == "pull":
        await _show_pull(client, task)
        return None
    with AnswerPrinter() as printer:
        return await printer.show(client.follow(task.id, on_lost=printer.lost))


async def show_own(client: Client, task: Task) -> Response | None:
    """As `show`, for a task that nobody else is waiting for: Ctrl-C cancels it."""
    async with _cancelling(client, task):
        return await show(client, task)


@asynccontextmanager
async def _cancelling(client: Client, task: Task) -> AsyncIterator[None]:
    try:
        yield
    except (asyncio.CancelledError, BrokenPipeError):
        try:
            async with asyncio.timeout(_CANCEL_SECONDS):
                await client.cancel(task.id)
        except (Problem, TimeoutError):
            note(f"The service may still be at work. `lmsp tasks cancel {task.id}` stops it.")
        raise


class AnswerPrinter:
    """The answer goes to standard output. The rest is shown only to a person, and dimly."""

    def __init__(self) -> None:
        self._aside = Console(stderr=True, soft_wrap=True)
        self._watched = sys.stdout.isatty() and self._aside.is_terminal
        self._spinner = self._aside.status("")
        self._wrapper = Wrapper(self._aside.width)
        self._spinning = False
        self._line_open = False
        self._reasoning = False

    def __enter__(self) -> Self:
        self._spin("")
        return self

    def __exit__(self, *_: object) -> None:
        self._settle()
        self._end_line()

    def lost(self, problem: Problem) -> None:
        if self._watched:
            self._end_line()
            self._spin("Lost the service. Waiting for it.")
        else:
            _note_lost(problem)

    async def show(self, events: AsyncGenerator[Event]) -> Response:
        printed = 0
        async with aclosing(events):
            async for event in events:
                match event:
                    case ReasoningDelta(choice=0) if self._watched:
                        self._write(event.delta, reasoning=True)
                    case TextDelta(choice=0):
                        self._write(event.delta)
                        printed += len(event.delta)
                    case ToolCalled(choice=0):
                        self._settle()
                        self._end_line()
                        note(f"Tool call: {event.call.name} {event.call.arguments}")
                    case ResponseEnded():
                        response = event.response
        # A service with no event streams gives the whole text at the end.
        self._write(response.output_text[printed:])
        _check(response.status == "completed", response.error)
        if response.stop_reason == "length":
            self._end_line()
            note("The answer was cut at its limit of tokens.")
        return response

    def _write(self, text: str, reasoning: bool = False) -> None:
        if not (text := safe_text(text)):
            return
        self._settle()
        if self._reasoning != reasoning:
            self._end_line()
            if self._reasoning:
                self._aside.print()
            self._reasoning = reasoning
        self._print(self._wrapper.feed(text) if self._watched else text)
        self._line_open = not text.endswith("\n")

    def _end_line(self) -> None:
        if self._line_open:
            self._line_open = False
            self._print(self._wrapper.flush() + "\n")

    def _print(self, text: str) -> None:
        if self._reasoning:
            self._aside.print(Text(text, style="dim italic"), end="")
        else:
            print(text, end="", flush=True)

    def _spin(self, message: str) -> None:
        if self._watched:
            self._spinner.update(Text(message, style="dim"))
            self._spinner.start()
            self._spinning = True

    def _settle(self) -> None:
        if self._spinning:
            self._spinning = False
            self._spinner.stop()


async def _show_pull(client: Client, task: Task) -> None:
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        DownloadColumn(),
        TransferSpeedColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    stages: dict[str, TaskID] = {}
    tenths = None
    with bar:
        async for event in client.follow(task.id, on_lost=_note_lost):
            if isinstance(event, PullEnded):
                ending = event
            elif isinstance(event, PullProgress):
                if event.stage not in stages:
                    stages[event.stage] = bar.add_task(event.stage, total=None)
                for stage, row in stages.items():
                    bar.update(row, visible=stage == event.stage)
                bar.update(
                    stages[event.stage], completed=event.completed, total=event.total or None
                )
                # A log gets a line for each tenth.
                step = (event.stage, 10 * event.completed // event.total if event.total else None)
                if bar.disable and step != tenths:
                    note(event.stage if step[1] is None else f"{event.stage} {step[1] * 10}%")
                tenths = step
    _check(ending.type == "pull.completed", ending.error)
    say(f"Pulled {ending.model.id if ending.model else task.model}.")


def _note_lost(problem: Problem) -> None:
    note(f"{problem.detail} Waiting for it to come back.")


def _check(completed: bool, error: ProblemDetails | None) -> None:
    if error:
        raise Problem.from_details(error)
    if not completed:
        raise Problem("cancelled", "The task was cancelled.")
