"""Reads JSON that may be hostile, and tells beforehand what that will cost."""

from codecs import BOM_UTF8
from typing import Any

from pydantic_core import from_json

from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Problem

MAX_VALUES = 500_000
# The parser stops at about 200, and a request is read again from inside records and messages.
MAX_NESTING = 128
# About what a value takes in memory once it is parsed and validated, however short its text.
VALUE_BYTES = 200
_SLICE_BYTES = 2**20


def count_values(text: bytes) -> int:
    """Counts commas and opening brackets outside strings, and stops once past `MAX_VALUES`."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    values, in_string = 1, 0
    for start in range(0, len(unescaped), _SLICE_BYTES):
        pieces = unescaped[start : start + _SLICE_BYTES].split(b'"')
        values += sum(map(b"".join(pieces[in_string::2]).count, b",[{"))
        in_string = (in_string + len(pieces) - 1) % 2
        if values > MAX_VALUES:
            break
    return values


def footprint(text: bytes) -> int:
    """About how many bytes of memory the parsed text takes."""
    return len(text) + VALUE_BYTES * count_values(text)


def json_object(text: str) -> JsonObject | None:
    """The object that the text holds, if it holds one."""
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def parse_json(body: bytes) -> Any:
    try:
        data = from_json(body.removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise Problem(
            "invalid_json", f"The body is not valid JSON: {error}. Send one JSON object in UTF-8."
        ) from None
    level: list[Any] = [[data]]
    for _ in range(MAX_NESTING + 1):
        members = (node.values() if type(node) is dict else node for node in level)
        level = [child for children in members for child in children if type(child) in (dict, list)]
        if not level:
            return data
    raise Problem("invalid_json", f"The body nests more than {MAX_NESTING} levels. Flatten it.")
