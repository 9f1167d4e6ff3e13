"""Reading one tool call, in the form that a family describes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from appliance.engine.output import values
from appliance.engine.output.cursor import SPACE, Cursor, Malformed, Reading, markers
from appliance.engine.output.markers import Markers
from appliance.engine.output.shapes import keys_in, properties_of, type_of, types_of
from appliance.engine.output.syntax import Calls, Envelope, Json, Pythonic, Quoted, Tagged
from appliance.protocol.base import JsonObject
from appliance.protocol.requests import Tool

# A field, or a word of a marker. Whitespace may stand before each.
PART = re.compile(r"\{\w+\}|<?[^\s<{]+")
FIELD = re.compile(r'[^"<>\[\n]*')
KEYWORD = re.compile(r"[^\s=,()]*")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: JsonObject


@cache
def parts(pattern: str) -> list[str]:
    return PART.findall(pattern)


class CallReader:
    """Raises `Malformed` at the first character that cannot belong to a call of an offered tool."""

    def __init__(self, cursor: Cursor, tools: Iterable[Tool]) -> None:
        self._cursor = cursor
        self.schemas = {tool.name: tool.parameters for tool in tools}
        self._names = Markers(self.schemas)

    def read(self, form: Calls, may_be_bare: bool) -> Reading[list[Call]]:
        """One call, or the several of a list, or none of an empty section."""
        cursor = self._cursor
        opener, closer = (marker.strip() for marker in form.section)
        if opener and (yield from cursor.skip(opener)) and (yield from cursor.skip(closer)):
            return []
        marked = bool(form.start) and (yield from cursor.skip(form.start.strip()))
        if not marked and not (form.bare and may_be_bare):
            raise Malformed
        name = (yield from self._fields(form.head)).get("{name}", "")
        calls = yield from self._body(form, name, marked)
        # The arguments are whole by now, so a model that forgets to close the call is forgiven.
        for word in parts(form.end):
            yield from cursor.skip(word)
        return calls

    def arguments(self, notation: values.Notation = values.JSON) -> Reading[JsonObject]:
        return _object((yield from values.read_value(self._cursor, notation)))

    def _body(self, form: Calls, name: str, marked: bool) -> Reading[list[Call]]:
        cursor = self._cursor
        match form.arguments:
            case None:
                return [Call(name, {})]
            case Json() if form.end and (yield from self._ahead(parts(form.end)[0])):
                return [Call(name, {})]
            case Json():
                return [Call(name, (yield from self.arguments()))]
            case Quoted(quote):
                notation = values.raw_quoted(quote, keys_in(self.schemas[name]))
                return [Call(name, (yield from self.arguments(notation)))]
            case Tagged() as tags:
                return [Call(name, (yield from self._tagged(form, tags, self.schemas[name])))]
            case Pythonic() if name:
                return [(yield from self._python_call(name))]
            case Pythonic():
                yield from cursor.expect("[")
                calls = yield from values.read_list(cursor, "]", self._python_call)
            case Envelope():
                value = yield from values.read_value(cursor, values.JSON)
                envelopes = value if isinstance(value, list) else [value]
                calls = [self._opened(envelope, marked) for envelope in envelopes]
        if not calls:
            raise Malformed
        return calls

    def _fields(self, pattern: str, keys: values.Keys | None = None) -> Reading[dict[str, str]]:
        cursor = self._cursor
        fields = {}
        remaining = iter(parts(pattern))
        for part in remaining:
            if part == "{name}":
                fields[part] = yield from self._name()
            elif part == "{key}" and keys:
                fields[part] = yield from keys.read(cursor)
                next(remaining)  # The key's closer has been read with it.
            elif part.startswith("{"):
                fields[part] = (yield from cursor.run(FIELD)).strip()
            else:
                yield from cursor.expect(part)
        return fields

    def _name(self) -> Reading[str]:
        yield from self._cursor.run(SPACE)
        if name := (yield from self._cursor.take(self._names)):
            return name
        raise Malformed

    def _opened(self, envelope: Any, marked: bool) -> Call:
        name = envelope.get("name") if isinstance(envelope, dict) else None
        if not isinstance(name, str) or name not in self.schemas:
            raise Malformed
        arguments = envelope.get("arguments", envelope.get("parameters"))
        # Without a marker, an object that only has a name is an answer.
        if arguments is None and marked and envelope.keys() <= {"name", "arguments", "parameters"}:
            arguments = {}
        return Call(name, _object(arguments))

    def _python_call(self, name: str = "") -> Reading[Call]:
        cursor = self._cursor
        name = name or (yield from self._name())
        keys = values.Keys(KEYWORD, "=", properties_of(self.schemas[name]))

        def argument() -> Reading[tuple[str, Any]]:
            key = yield from keys.read(cursor)
            return key, (yield from values.read_value(cursor, values.PYTHON))

        yield from cursor.expect("(")
        return Call(name, dict((yield from values.read_list(cursor, ")", argument))))

    def _tagged(self, form: Calls, tags: Tagged, schema: JsonObject) -> Reading[JsonObject]:
        declared = properties_of(schema)
        awaited = set(map(tags.written, declared))
        keys = values.Keys(FIELD, parts(tags.open.partition("{key}")[2])[0], awaited)
        arguments = {}
        while not (yield from self._ahead(parts(form.end)[0])):
            fields = yield from self._fields(tags.open, keys)
            awaited.discard(key := fields["{key}"])
            for character, written in reversed(list(tags.escapes.items())):
                key = key.replace(written, character)
            text = yield from self._tagged_text(form, tags, keys, awaited)
            text = text.removeprefix(tags.padding).removesuffix(tags.padding)
            if "{kind}" not in fields:
                types = types_of(declared.get(key, True), schema)
            elif fields["{kind}"] == tags.kinds["string"]:
                types = {"string"}
            else:
                types = set(tags.kinds) - {"string"}
            arguments[key] = _typed(text, types)
        return arguments

    def _tagged_text(
        self, form: Calls, tags: Tagged, keys: values.Keys, awaited: set[str]
    ) -> Reading[str]:
        """Nothing is escaped here, so a tag counts only if what follows it fits."""
        cursor = self._cursor
        opener, ender = parts(tags.open)[0], parts(form.end)[0]
        stops = markers(tags.close, opener, ender)
        pieces = []
        while True:
            text, stop = yield from cursor.until(stops)
            pieces.append(text)
            after = cursor.position
            if stop == tags.close:
                if (yield from self._ahead(opener)) or (yield from self._ahead(ender)):
                    return "".join(pieces)
            else:
                cursor.move(after - len(stop))
                left_open = yield from (
                    self._is_awaited(tags, keys, awaited) if stop == opener else self._is_over(form)
                )
                cursor.move(after - len(stop) if left_open else after)
                if left_open:
                    return "".join(pieces)
            pieces.append(stop)

    def _is_awaited(self, tags: Tagged, keys: values.Keys, awaited: set[str]) -> Reading[bool]:
        try:
            return (yield from self._fields(tags.open, keys))["{key}"] in awaited
        except Malformed:
            return False

    def _is_over(self, form: Calls) -> Reading[bool]:
        cursor = self._cursor
        for word in parts(form.end):
            if not (yield from cursor.skip(word)):
                return False
        yield from cursor.run(SPACE)
        sequels = markers(form.start.strip(), form.section[1].strip())
        return (yield from cursor.at_end()) or bool((yield from cursor.take(sequels)))

    def _ahead(self, word: str) -> Reading[bool]:
        start = self._cursor.position
        found = yield from self._cursor.skip(word)
        self._cursor.move(start)
        return found


def _object(arguments: Any) -> JsonObject:
    """Some models write the object as a JSON string."""
    if isinstance(arguments, str):
        arguments = values.decode(arguments, values.JSON)
    if not isinstance(arguments, dict):
        raise Malformed
    return arguments


def _typed(text: str, types: set[str]) -> Any:
    """The text, unless it reads as a value of another type that is wanted."""
    if types == {"string"}:
        return text
    try:
        value = values.decode(text, values.PYTHON)
    except Malformed:
        return text
    return text if "string" in types and type_of(value) not in types - {"string"} else value
