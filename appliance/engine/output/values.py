"""Values as models write them: JSON, Python's literals, and JSON with other quotes."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from appliance.engine.output.cursor import SPACE, Cursor, Malformed, Reading, markers
from appliance.engine.output.markers import Markers

MAX_DEPTH = 64

WORD = re.compile(r"[\w+.-]*")
BARE_KEY = re.compile(r"[^:,{}\[\]<\n]*")
BARE_VALUE = re.compile(r"[^,{}\[\]<\n]*")
NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
ESCAPE = re.compile(
    r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL
)
ESCAPED = dict(zip("nrtbf/\\\"'", "\n\r\t\b\f/\\\"'", strict=True))

JSON_WORDS = {"true": True, "false": False, "null": None}
ANY_WORDS = {**JSON_WORDS, "True": True, "False": False, "None": None}


class Keys:
    """Keys that stand without quotes: a run of `characters`, and then `closer`.

    A key that a schema has `declared` may hold any others, as `ids[]` and `xml:lang` do.
    """

    def __init__(self, characters: re.Pattern[str], closer: str, declared: Iterable[str]) -> None:
        self._characters = characters
        self._closer = closer
        self._unusual = Markers(key + closer for key in declared if not characters.fullmatch(key))

    def read(self, cursor: Cursor) -> Reading[str]:
        yield from cursor.run(SPACE)
        if key := (yield from cursor.take(self._unusual)):
            return key.removesuffix(self._closer)
        key = yield from cursor.run(self._characters)
        yield from cursor.expect(self._closer)
        return key.strip()


@dataclass(frozen=True)
class Notation:
    quotes: tuple[str, ...]
    words: Mapping[str, bool | None]
    raw_quote: str = ""
    """A quote inside which a backslash is a backslash. With one, words may be bare."""
    bare_keys: Keys | None = None


JSON = Notation(('"',), JSON_WORDS)
PYTHON = Notation(('"', "'", '"""', "'''"), ANY_WORDS)


def raw_quoted(quote: str, declared: Iterable[str]) -> Notation:
    return Notation((quote, '"', "'"), ANY_WORDS, quote, Keys(BARE_KEY, ":", declared))


def read_value(cursor: Cursor, notation: Notation, depth: int = 0) -> Reading[Any]:
    if depth > MAX_DEPTH:
        raise Malformed
    yield from cursor.run(SPACE)
    opener = yield from cursor.take(markers("{", "[", *notation.quotes))
    if opener == "{":
        return dict((yield from read_list(cursor, "}", lambda: _member(cursor, notation, depth))))
    if opener == "[":
        return (yield from read_list(cursor, "]", lambda: read_value(cursor, notation, depth + 1)))
    if opener:
        return (yield from _string(cursor, notation, opener))
    word = (yield from cursor.run(BARE_VALUE if notation.raw_quote else WORD)).strip()
    if word in notation.words:
        return notation.words[word]
    if NUMBER.fullmatch(word) and math.isfinite(float(word)):
        return json.loads(word)
    if word and notation.raw_quote:
        return word
    raise Malformed


def read_list(cursor: Cursor, close: str, item: Callable[[], Reading[Any]]) -> Reading[list[Any]]:
    """Items with commas between them, and perhaps one after the last, up to `close`."""
    items = []
    while not (yield from cursor.skip(close)):
        items.append((yield from item()))
        if not (yield from cursor.skip(",")):
            yield from cursor.expect(close)
            break
    return items


def decode(text: str, notation: Notation) -> Any:
    """The one value that `text` holds. Raises `Malformed`."""
    cursor = Cursor()
    cursor.add(text)
    cursor.end(cut=False)
    try:
        next(read_value(cursor, notation))
    except StopIteration as done:
        if not cursor.rest().strip():
            return done.value
    raise Malformed


def _member(cursor: Cursor, notation: Notation, depth: int) -> Reading[tuple[str, Any]]:
    yield from cursor.run(SPACE)
    if quote := (yield from cursor.take(markers(*notation.quotes))):
        key = yield from _string(cursor, notation, quote)
        yield from cursor.expect(":")
    elif not notation.bare_keys or not (key := (yield from notation.bare_keys.read(cursor))):
        raise Malformed
    return key, (yield from read_value(cursor, notation, depth + 1))


def _string(cursor: Cursor, notation: Notation, quote: str) -> Reading[str]:
    if quote == notation.raw_quote:
        return (yield from cursor.until(markers(quote)))[0]
    stops = markers(quote, "\\\\", "\\" + quote[0])
    pieces = []
    while True:
        text, stop = yield from cursor.until(stops)
        pieces.append(text)
        if stop == quote:
            break
        pieces.append(stop)
    text = ESCAPE.sub(_unescape, "".join(pieces))
    # This joins the halves of surrogate pairs, and replaces a half that is alone.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else ESCAPED.get(code, escape[0])
