"""Separates reasoning, answer text and tool calls while they are written."""

import re
from collections.abc import Sequence
from contextlib import suppress

from appliance.engine.output.calls import Call, CallReader
from appliance.engine.output.cursor import SPACE, Cursor, CutShort, Malformed, Reading, markers
from appliance.engine.output.pieces import Piece, Pieces
from appliance.engine.output.syntax import Family, Headers, Reasoning
from appliance.protocol.requests import Tool

# When a limit ends the output, this much of a marker is still more likely to be text.
LIKELY_TEXT = 3


def opened_by(prompt_tail: str, family: Family) -> Reasoning | None:
    """The reasoning that the prompt leaves open."""
    for kind in family.reasoning:
        _, opened, rest = prompt_tail.rpartition(kind.open)
        if opened and not any(end in rest for end in (kind.close, *family.framing)):
            return kind
    return None


class Parser:
    """Takes any text. What looks like a call and is not one is delivered as text."""

    def __init__(
        self,
        family: Family,
        tools: Sequence[Tool] = (),
        prompt_tail: str = "",
        *,
        continued: bool = False,
        json_answer: bool = False,
    ) -> None:
        """`continued`: the prompt ends inside the answer. `json_answer`: it holds no markers."""
        self._family = family
        self._cursor = Cursor()
        self._calls = CallReader(self._cursor, tools)
        self._forms = family.calls if tools else ()
        self._json_answer = json_answer
        self._reasoning = opened_by(prompt_tail, family)
        marked = bool(self._forms or family.reasoning)
        begun = not marked or (continued and not self._reasoning)
        self._pieces = Pieces(family.padding if marked else "", begun)
        self._openers = tuple(marker for form in self._forms for marker in form.openers)
        self._bare = tuple(form.bare for form in self._forms if form.bare)
        self._stops = (*self._openers, *family.framing)
        self._firsts = self._bare + tuple(m for r in family.reasoning for m in (r.open, r.close))
        if family.headers:
            self._stops += family.headers.starts
            self._firsts += (family.headers.first,)
        # No call is tried inside a failed one, which keeps the time linear. Reasoning has a limit
        # of its own, so that a broken draft cannot hide the call that follows it.
        self._failed_until: dict[Reasoning | None, int] = {}
        self.in_markup = False
        """Whether a call or a header is being read."""
        self._reading = self._read()

    @property
    def in_reasoning(self) -> bool:
        return self._reasoning is not None and not self.in_markup

    def feed(self, text: str) -> list[Piece]:
        self._cursor.add(text)
        next(self._reading)
        return self._pieces.take()

    def finish(self, cut: bool) -> list[Piece]:
        """A call that was `cut` short is left out."""
        self._cursor.end(cut)
        with suppress(CutShort):
            next(self._reading, None)
        if not self.in_markup and len(rest := self._cursor.rest()) <= LIKELY_TEXT:
            self._write(rest)
        self._pieces.finish()
        return self._pieces.take()

    def _read(self) -> Reading[None]:
        while True:
            text, marker = yield from self._advance()
            if marker:
                yield from self._follow(marker)
            elif text:
                self._write(text)
            else:
                return

    def _advance(self) -> Reading[tuple[str, str]]:
        family, cursor = self._family, self._cursor
        stops = self._stops
        first: tuple[str, ...] = ()
        if self._reasoning:
            stops += (self._reasoning.close,)
            first = () if self._pieces.reasoned else (self._reasoning.open,)
        elif not self._pieces.answered:
            first = self._firsts
        elif self._json_answer:
            stops = ()
        else:
            stops += tuple(kind.open for kind in family.reasoning if kind.anywhere)
            first = self._bare if self._pieces.just_called else ()
        if not first:
            return (yield from cursor.advance(markers(*stops)))
        # The markers in `first` count only while there has been nothing but whitespace.
        if marker := (yield from cursor.take(markers(*first, *stops))):
            return "", marker
        return (yield from cursor.character()), ""

    def _write(self, text: str) -> None:
        if self._reasoning:
            self._pieces.reason(text)
        else:
            self._pieces.answer(text)

    def _follow(self, marker: str) -> Reading[None]:
        family = self._family
        start = self._cursor.position - len(marker)
        if opened := [kind for kind in family.reasoning if kind.open == marker]:
            self._switch(opened[0])
        elif marker in family.framing or any(kind.close == marker for kind in family.reasoning):
            self._switch(None)
        elif start < self._failed_until.get(self._reasoning, 0):
            self._write(marker)
        else:
            self.in_markup = True
            if not (yield from self._markup(marker, start)):
                self._cursor.move(start + len(marker))
                self._write(marker)
            self.in_markup = False

    def _switch(self, reasoning: Reasoning | None) -> None:
        self._reasoning = reasoning
        self._pieces.boundary()

    def _markup(self, marker: str, start: int) -> Reading[bool]:
        cursor = self._cursor
        headers = self._family.headers
        if headers and marker.startswith((headers.first, *headers.starts)):
            with suppress(Malformed):
                cursor.move(start)
                yield from self._message(headers)
                return True
            self._failed_until[self._reasoning] = cursor.position
            return False
        try:
            calls = yield from self._call(marker, start)
            if calls is not None and self._reasoning:
                calls = yield from self._last_calls(calls)
        except CutShort:
            if marker in self._bare:
                self._keep_unless_call(start)
            else:
                self._pieces.call([])
            raise
        if calls is None:
            return False
        self._reasoning = None
        self._pieces.call(calls)
        yield from self._after_call()
        return True

    def _call(self, marker: str, start: int) -> Reading[list[Call] | None]:
        forms = [f for f in self._forms if marker in (*f.openers, f.bare)]
        furthest = start
        for form in forms:
            self._cursor.move(start)
            with suppress(Malformed):
                return (yield from self._calls.read(form, may_be_bare=marker == form.bare))
            furthest = max(furthest, self._cursor.position)
        self._failed_until[self._reasoning] = furthest
        return None

    def _after_call(self) -> Reading[None]:
        words = (text or "" for form in self._forms for text in (form.section[1], form.separator))
        for word in dict.fromkeys(filter(None, map(str.strip, words))):
            yield from self._cursor.skip(word)

    def _last_calls(self, calls: list[Call]) -> Reading[list[Call] | None]:
        """Calls in reasoning are drafts, unless the output ends with them."""
        cursor = self._cursor
        while True:
            yield from self._after_call()
            yield from cursor.run(SPACE)
            start = cursor.position
            if (yield from cursor.at_end()):
                return calls
            marker = yield from cursor.take(markers(*self._openers))
            more = yield from self._call(marker, start)
            if more is None:
                return None
            calls += more

    def _keep_unless_call(self, start: int) -> None:
        """Unmarked text that was cut short is an answer, unless it has named a tool."""
        self._cursor.move(start)
        text = self._cursor.rest()
        if not any(f'"{name}"' in text or f"{name}(" in text for name in self._calls.schemas):
            self._write(text)

    def _message(self, headers: Headers) -> Reading[None]:
        cursor = self._cursor
        header, end = yield from cursor.until(markers(headers.end, *self._family.framing))
        if end != headers.end:
            cursor.move(cursor.position - len(end))
            raise Malformed
        reasons = re.search(headers.reasoning, header)
        self._switch(self._family.reasoning[0] if reasons else None)
        names = [n for n in re.findall(headers.recipient, header) if n in self._calls.schemas]
        if names:
            body = cursor.position
            try:
                self._pieces.call([Call(names[0], (yield from self._calls.arguments()))])
                self._reasoning = None
            except Malformed:
                self._failed_until[self._reasoning] = cursor.position
                cursor.move(body)
