"""The grammar of a tool's arguments, in each of the notations that families have for them."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from appliance.engine.output.lark import ANYTHING, NOTHING, Rules, either, quoted
from appliance.engine.output.relaxing import standalone
from appliance.engine.output.shapes import branches, choices_of, type_of, types_of
from appliance.engine.output.syntax import Calls, Pythonic, Quoted, Tagged
from appliance.protocol.base import JsonObject

ANY_KEY = r"/[\w.\-]{1,128}/"

# llguidance knows formats only for strings that JSON quotes. These are the ones that tools use.
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
# Beside another limit, llguidance tries every length up to the longest, and runs out of fuel.
MAX_SHARED_LENGTH = 256
# A longer `minLength` exhausts it too: with the guard against an early marker, or beside a pattern.
_MOST_GUARDED_LENGTH, _MOST_SHARED_MINIMUM = 8, 64
# A pattern with no anchor but at its ends.
PLAIN_PATTERN = re.compile(r"(\^?)((?:\\.|\[(?:\\.|[^\]\\])*\]|[^\\\[^$])*)(\$?)", re.DOTALL)


class ArgumentRules:
    """`root` is the tool's schema, as `for_grammar` leaves it."""

    def __init__(self, rules: Rules, root: JsonObject) -> None:
        self._rules = rules
        self._literal = rules.literal
        self._root = root
        self._quoted_rules: dict[str, str] = {}
        self._unwritten: list[tuple[str, Any]] = []

    def arguments(self, form: Calls) -> str:
        match form.arguments:
            case Tagged() as tags:
                return self._objects(lambda key, value: self._tagged(tags, key, value), "")
            case Pythonic():
                return self._objects(
                    lambda key, value: f'{self._key(key)} "=" {self.json(value)}', ", "
                )
            case Quoted(quote):
                return self._all_quoted(quote)
            case _:
                return self.json(self._root)

    def json(self, schema: Any) -> str:
        part = schema if isinstance(schema, dict) else {}
        return self._rules.add(f"%json {standalone(part, self._root)}")

    def _objects(self, member: Callable[[str | None, Any], str], separator: str) -> str:
        shapes = branches(self._root, self._root)
        return either(self._members(shape, member, separator) for shape in shapes)

    def _members(
        self, shape: JsonObject, member: Callable[[str | None, Any], str], separator: str
    ) -> str:
        """The properties in their order. `member` gets None for a key of the model's choice."""
        comma = self._literal(separator)
        first = later = NOTHING
        others = shape.get("additionalProperties", True)
        if others is not False:
            other = self._rules.add(member(None, others))
            later = self._rules.add(f"({comma} {other})*")
            first = self._rules.add(f"({other} {later})?")
        required = dict.fromkeys(shape.get("required", ()), others)
        declared = shape.get("properties", {})
        properties = {**declared, **{key: required[key] for key in required if key not in declared}}
        for key, value in reversed(properties.items()):
            if value is False:
                continue
            this = self._rules.add(member(key, value))
            optional = key not in required
            first = self._rules.add(f"{this} {later}" + (f" | {first}" if optional else ""))
            later = self._rules.add(f"({comma} {this}){'?' if optional else ''} {later}")
        return first

    def _tagged(self, tags: Tagged, key: str | None, schema: Any) -> str:
        before, _, after = tags.open.partition("{key}")
        written = key and tags.written(key)
        end = tags.padding + tags.close
        options = []
        for kind, shape in self._kinds(schema):
            opener = self._literal(after.replace("{kind}", tags.kinds.get(kind, "")) + tags.padding)
            if kind == "string":
                options.append(f"{opener} {self._text(shape, tags.padding, tags.close)}")
            else:
                options.append(f"{opener} {self.json(shape)} {self._literal(end)}")
        parts = self._literal(before), self._key(written), either(options), self._literal(tags.gap)
        return " ".join(parts)

    def _all_quoted(self, quote: str) -> str:
        top = self._quoted(self._root)
        while self._unwritten:
            name, schema = self._unwritten.pop()
            options = (self._quoted_kind(quote, *kind) for kind in self._kinds(schema))
            self._rules.define(name, either(options))
        return top

    def _quoted(self, schema: Any) -> str:
        """A rule is named now and written later, since a schema may contain itself."""
        identity = json.dumps(schema)
        if identity not in self._quoted_rules:
            self._quoted_rules[identity] = self._rules.new_name()
            self._unwritten.append((self._quoted_rules[identity], schema))
        return self._quoted_rules[identity]

    def _quoted_kind(self, quote: str, kind: str, shape: JsonObject) -> str:
        def member(key: str | None, value: Any) -> str:
            return f'{self._key(key)} ":" {self._quoted(value)}'

        if kind == "string":
            return f"{self._literal(quote)} {self._text(shape, '', quote)}"
        if kind == "object":
            properties = sorted(shape.get("properties", {}).items(), key=lambda p: p[0].lower())
            members = self._members({**shape, "properties": dict(properties)}, member, ",")
            return f'"{{" {members} "}}"'
        if kind != "array":
            return self.json(shape)
        items = shape.get("items", True)
        if leading := shape.get("prefixItems", items if isinstance(items, list) else None):
            listed = ' "," '.join(self._quoted(item) for item in leading)
            return f'"[" {listed} "]"'
        least, most = shape.get("minItems", 0), shape.get("maxItems")
        item = self._quoted(items)
        more = f"{max(least - 1, 0)},{'' if most is None else max(most - 1, 0)}"
        others = "" if most == 1 else f'("," {item}){{{more}}}'
        return '"[" "]"' if most == 0 else f'"[" ({item} {others}){"" if least else "?"} "]"'

    def _kinds(self, schema: Any) -> list[tuple[str, JsonObject]]:
        """The schema as alternatives of one JSON type each."""
        kinds = []
        for shape in branches(schema, self._root):
            stated = shape.get("type", [])
            whole = "integer" in stated and "number" not in stated
            for kind in sorted(types_of(shape, self._root)):
                exact = "integer" if kind == "number" and whole else kind
                kinds.append((kind, shape | {"type": exact}))
        return kinds

    def _text(self, shape: JsonObject, padding: str, close: str) -> str:
        """An unescaped string and the marker after it."""
        if choices := choices_of(shape):
            texts = (choice for choice in choices if type_of(choice) == "string")
            return f"{either(map(self._literal, texts))} {self._literal(padding + close)}"
        if limits := _limits(shape, padding, close):
            return self._rules.up_to(padding + close, " & ".join(limits))
        return self._rules.up_to(close)

    def _key(self, key: str | None) -> str:
        return ANY_KEY if key is None else self._literal(key)


def _limits(shape: JsonObject, padding: str, close: str) -> list[str]:
    """Patterns that an unescaped string must all match."""
    limits = []
    if written := FORMATS.get(shape.get("format", "")):
        limits.append(f"/{regex_to_lark(written, 'd')}/")
    if "pattern" in shape and (plain := PLAIN_PATTERN.fullmatch(shape["pattern"])):
        before, after = ("" if anchor else "(?s:.*)" for anchor in (plain[1], plain[3]))
        limits.append(f"/{before}({regex_to_lark(plain[2], 'dw')}){after}/")
    least = shape.get("minLength")
    if least and (least <= _MOST_SHARED_MINIMUM or not limits):
        limits.append(f"/(?s:.{{{least},}})/")
        if least <= _MOST_GUARDED_LENGTH:
            # The marker must not pass for the rest of a string that is too short.
            early = f"/(?s:.{{0,{least - 1 + len(padding)}}})/ {quoted(close)} {ANYTHING}"
            limits.append(f"~({early})")
    most = shape.get("maxLength")
    if most is not None and (most <= MAX_SHARED_LENGTH or not limits):
        limits.append(f"/(?s:.{{0,{most}}})/")
    return limits
