"""Writing a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

from appliance.protocol.errors import Problem

MAX_GRAMMAR_CHARACTERS = 8 * 2**20
ANYTHING = "/(?s:.*)/"
NOTHING = '""'


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Rules:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._size = 0

    def add(self, body: str, options: str = "") -> str:
        """The name of a rule with this body."""
        if (body, options) not in self._names:
            name = self._names[body, options] = self.new_name()
            self.define(name + options, body)
        return self._names[body, options]

    def literal(self, text: str) -> str:
        """A character at a time: the lexer is greedy, and never backs out of a longer marker."""
        return self.add(" ".join(self.add(quoted(sign)) for sign in text)) if text else NOTHING

    def up_to(self, marker: str, text: str = ANYTHING) -> str:
        """Any `text` up to and with the first `marker`."""
        return self.lexeme(f"({text}) {quoted(marker)}", "[lazy]")

    def lexeme(self, terminals: str, options: str = "") -> str:
        """A rule that the lexer matches alone, which is fast, and allows `&` and `~`."""
        if (terminals, "terminal") not in self._names:
            name = self._names[terminals, "terminal"] = self.new_name().upper()
            self.define(name, terminals)
        return self.add(self._names[terminals, "terminal"], options)

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            detail = "The schemas together make too large a grammar. Send fewer or smaller ones."
            raise Problem("invalid_schema", detail)
        self._lines.append(f"{name}: {body}")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])
