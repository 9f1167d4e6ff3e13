"""The grammar of a whole turn: free reasoning, then the answer or the calls that are asked for.

It speaks of text, never of tokens, as the parser does, so the two cannot disagree on a marker.
"""

import json
import re
from dataclasses import dataclass

from appliance.engine.output.arguments import ArgumentRules
from appliance.engine.output.lark import ANYTHING, NOTHING, Rules, either, quoted
from appliance.engine.output.syntax import Envelope, Family, Pythonic, Reasoning
from appliance.protocol.base import JsonObject


@dataclass(frozen=True)
class Turn:
    """What a turn may hold. The schemas are as `for_grammar` leaves them."""

    open_reasoning: Reasoning | None
    """The prompt has opened it."""
    may_reason: bool
    answer: JsonObject | None
    """The answer's schema, or None for any text."""
    tools: dict[str, JsonObject]
    must_call: bool
    parallel: bool


def grammar_of(family: Family, turn: Turn) -> str:
    return _Writer(family, turn).grammar()


class _Writer:
    def __init__(self, family: Family, turn: Turn) -> None:
        self._family = family
        self._form = family.calls[0]
        self._turn = turn
        self._rules = Rules()
        self._literal = self._rules.literal

    def grammar(self) -> str:
        family, turn = self._family, self._turn
        free = turn.answer is None and not turn.must_call and not family.headers
        padded = family.padding and (turn.may_reason or turn.open_reasoning) and not free
        gap = '"\\n"? "\\n"?' if padded else NOTHING
        reasoning = NOTHING
        if kind := turn.open_reasoning:
            reasoning = f"{self._rules.up_to(kind.close)} {self._literal(kind.then)}"
        elif turn.may_reason:
            kind = family.reasoning[0]
            # Beside free text the opener must be part of a lexeme, or the text would swallow it.
            thought = (
                self._rules.up_to(kind.close, _starting(kind.open))
                if free
                else f"{gap} {self._literal(kind.open)} {self._rules.up_to(kind.close)}"
            )
            reasoning = f"({thought} {self._literal(kind.then)})?"
        return self._rules.grammar(f"{reasoning} {gap} {self._text() if free else self._bound()}")

    def _bound(self) -> str:
        """The first characters decide between the answer and the calls."""
        turn, headers = self._turn, self._family.headers
        options = []
        if not turn.must_call:
            header = self._literal(headers.answer if headers else "")
            if turn.answer is None:
                options.append(f"{header} {ANYTHING}")
            else:
                options.append(
                    f"{header} {ArgumentRules(self._rules, turn.answer).json(turn.answer)}"
                )
        if turn.tools:
            options.append(f"{self._literal(self._form.lead)} {self._calls()}")
        return either(options)

    def _text(self) -> str:
        """Any text; a call's opener leads into calls, or cannot be written if there is no tool."""
        form, turn = self._form, self._turn
        banned = [_starting(kind.open) for kind in self._family.reasoning[:1] if turn.may_reason]
        if form.bare and turn.tools:
            banned.append(_starting(form.bare))
        elif isinstance(form.arguments, Envelope) and form.bare:
            banned.append(_starting('{"name"'))
        if not turn.tools:
            banned += [f"{ANYTHING} {quoted(opener)} {ANYTHING}" for opener in form.openers]
        text = " & ".join([ANYTHING, *(f"~({pattern})" for pattern in banned)])
        options = [f"{self._rules.lexeme(text)}?"]
        if turn.tools:
            options += [
                f"{self._rules.up_to(opener, text)} {self._calls(opener)}"
                for opener in form.openers[:1]
            ]
            options += [self._calls(form.start)] if form.bare else []
        return either(options)

    def _calls(self, written: str = "") -> str:
        """The calls, but for their beginning, which is `written`."""
        form = self._form
        body = self._rules.add(either(self._call(*tool) for tool in self._turn.tools.items()))
        before, after = form.section[0] + form.start, form.end + form.section[1]
        between = form.end + (form.separator or "") + form.start
        if isinstance(form.arguments, Pythonic) or form.arguments == Envelope(listed=True):
            before, between, after = before + "[", ", ", "]" + after
        several = self._turn.parallel and form.separator is not None
        more = f"({self._literal(between)} {body})*" if several else ""
        return f"{self._literal(before.removeprefix(written))} {body} {more} {self._literal(after)}"

    def _call(self, name: str, schema: JsonObject) -> str:
        arguments = ArgumentRules(self._rules, schema).arguments(self._form)
        match self._form.arguments:
            case Envelope(key):
                head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '
                return f'{self._literal(head)} {arguments} "}}"'
            case Pythonic():
                return f'{self._literal(name + "(")} {arguments} ")"'
        fields = {"{name}": self._literal(name), "{number}": "/[0-9]{1,4}/"}
        parts = re.split(r"(\{\w+\})", self._form.head)
        return " ".join([*(fields.get(part) or self._literal(part) for part in parts), arguments])


def _starting(marker: str) -> str:
    return rf"/\s*/ {quoted(marker)} {ANYTHING}"
