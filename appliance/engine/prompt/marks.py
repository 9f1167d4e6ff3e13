"""Two rare characters that travel through a template inside a request's text, and go no further.

Both are printable, so that they also survive a template that prints a dictionary as Python does.
"""

import re
from collections.abc import Iterator

FOREIGN = "\N{EDITORIAL CORONIS}"
"""Stands at a place in a request's text. A marker that spans it is not the template's."""

_CODE = "\N{FORKED PARAGRAPHOS}"
_CODED = re.compile(f"{_CODE}([0-9]{{1,9}}){_CODE}")
_LITERALS = (FOREIGN, _CODE)
_FIRST_IMAGE = 3
_JSON_ESCAPES = {"\\\\": "\\\\"} | {f"\\u{ord(mark):04x}": mark for mark in _LITERALS}
_JSON_ESCAPE = re.compile("|".join(map(re.escape, _JSON_ESCAPES)))

PREFILL_END = f"{_CODE}2{_CODE}"


def image_mark(index: int) -> str:
    return f"{_CODE}{_FIRST_IMAGE + index}{_CODE}"


def escape_marks(text: str) -> str:
    """A request may hold the two characters as well."""
    return text.replace(_CODE, f"{_CODE}1{_CODE}").replace(FOREIGN, f"{_CODE}0{_CODE}")


def marked_form(text: str) -> re.Pattern[str]:
    """Finds this text in a request's, wherever the marks fell."""
    return re.compile(f"{FOREIGN}*".join(map(re.escape, text)))


def restore_marks_in_json(text: str) -> str:
    return _JSON_ESCAPE.sub(lambda match: _JSON_ESCAPES[match[0]], text)


def without_marks(text: str) -> str:
    """The text as the request had it, less its images."""
    return _CODED.sub(_literal, text.replace(FOREIGN, ""))


def split_at_foreign(text: str) -> list[str]:
    """The unmarked texts between the `FOREIGN` marks."""
    between = text.split(FOREIGN)
    return [without_marks(piece) for piece in between] if _CODE in text else between


def split_at_images(text: str) -> Iterator[str | int]:
    """The marked texts, and between them the indexes of images."""
    start = 0
    for match in _CODED.finditer(text):
        if int(match[1]) >= _FIRST_IMAGE:
            yield text[start : match.start()]
            yield int(match[1]) - _FIRST_IMAGE
            start = match.end()
    yield text[start:]


def _literal(match: re.Match[str]) -> str:
    code = int(match[1])
    return _LITERALS[code] if code < len(_LITERALS) else ""
