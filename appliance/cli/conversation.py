"""A conversation, and holding one at a terminal."""

import asyncio
import sys
from collections.abc import Mapping

from appliance.cli.following import AnswerPrinter, show_own
from appliance.cli.output import note, print_table
from appliance.client import Client
from appliance.protocol.base import validate
from appliance.protocol.errors import Problem
from appliance.protocol.items import Item, Message
from appliance.protocol.requests import ResponseRequest

_FENCE = '"""'
_HELP = [
    ("/new", "Start a new conversation"),
    ("/model [NAME]", "List the models, or go on with another"),
    ("/bye", "Leave, as Ctrl-D does"),
    (_FENCE, "Begin or end a message of several lines"),
    ("Ctrl-C", "Stop the answer, and forget that turn"),
]


class Conversation:
    def __init__(self, client: Client, fields: Mapping[str, object]) -> None:
        self.client = client
        self.model = str(fields["model"])
        self._fields = fields
        self._previous: str | None = None
        self._unstored: list[Item] = []
        """The turns that have to be sent again, because the service does not keep them."""

    def forget(self) -> None:
        self._previous, self._unstored = None, []

    async def ask(self, text: str) -> None:
        """Print the answer. A turn that does not complete is not remembered."""
        items = [*self._unstored, Message(role="user", content=text)]
        turn = {"model": self.model, "input": items, "previous_response_id": self._previous}
        request = validate(ResponseRequest, {**self._fields, **turn})
        able = (await self.client.service()).description.capabilities
        if able.event_resume:
            response = await show_own(self.client, await self.client.submit(request))
        else:
            with AnswerPrinter() as printer:
                response = await printer.show(self.client.stream(request))
        assert response is not None
        if able.conversations:
            self._previous, self._unstored = response.id, []
        else:
            self._unstored = [*items, *response.output]


def converse(conversation: Conversation, runner: asyncio.Runner) -> None:
    if sys.platform != "win32":
        # Importing it gives `input` line editing and a history. Windows' console has its own.
        import readline

        # Pasted lines then wait for Enter, as one message.
        readline.parse_and_bind("set enable-bracketed-paste on")

    service = runner.run(conversation.client.service())
    conversation.model = runner.run(conversation.client.model(conversation.model)).id
    note(f"{conversation.model} on {service.name}. /help lists the commands, and Ctrl-D leaves.")
    while True:
        try:
            if (message := _read_message()) in {"/bye", "/exit", "/quit"}:
                return
            if message:
                runner.run(_act(conversation, message))
                print()
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            print()
        except Problem as problem:
            note(problem.detail)
            if problem.code == "context_length_exceeded":
                note("/new starts a new conversation.")


def _read_message() -> str:
    message = input(">>> ").strip()
    if not message.startswith(_FENCE):
        return message
    lines = [message.removeprefix(_FENCE)]
    while not lines[-1].rstrip().endswith(_FENCE):
        lines.append(input("... "))
    return "\n".join(lines).rstrip().removesuffix(_FENCE).strip("\n")


async def _act(conversation: Conversation, message: str) -> None:
    match message.split():
        case ["/new"]:
            conversation.forget()
            note("This is a new conversation.")
        case ["/model"]:
            models = await conversation.client.models()
            marks = {conversation.model: "*"}
            rows = [(marks.get(one.id, " "), one.id) for one in models if one.capabilities.chat]
            print_table([], rows)
        case ["/model", *_]:
            name = message.removeprefix("/model").strip()
            conversation.model = (await conversation.client.model(name)).id
            note(f"Going on with {conversation.model}.")
        # A path such as /etc/hosts is a message, not a mistyped command.
        case [word] if word.startswith("/") and word.count("/") == 1:
            print_table([], _HELP)
        case _:
            await conversation.ask(message)
