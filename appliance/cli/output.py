"""Printing. Names and model output come from others, and never reach a terminal as commands."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from appliance.protocol.devices import Device

# Control characters other than tab and line feed, and the overrides of writing direction.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")
_LINE_BREAKS = re.compile("[\t\n\u2028\u2029]")
_SPANS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))


def safe_text(text: str) -> str:
    return _UNSAFE.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


def safe_line(text: str) -> str:
    return _LINE_BREAKS.sub(" ", safe_text(text))


def say(line: str) -> None:
    print(safe_line(line), flush=True)


def note(line: str) -> None:
    """Beside the result, and so not into a pipe."""
    print(safe_line(line), file=sys.stderr, flush=True)


def print_json(data: object) -> None:
    from pydantic_core import to_jsonable_python

    # All but ASCII is escaped, which keeps a terminal safe and loses nothing.
    print(json.dumps(to_jsonable_python(data), indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Nothing is cut short or folded, so that any id can be copied or found with grep."""
    from rich.cells import cell_len

    lines = [[safe_line(cell) for cell in row] for row in (headings, *rows) if row]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)
        )
        print("  ".join(cells).rstrip())


def show_devices(devices: Iterable["Device"]) -> None:
    def row(device: "Device") -> list[str]:
        seen = relative(device.last_seen_at) if device.last_seen_at else "never"
        return [device.id, device.name, device.role, relative(device.created_at), seen]

    print_table(["ID", "NAME", "ROLE", "PAIRED", "LAST SEEN"], map(row, devices))


def size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count) if count else "-"


def relative(moment: datetime) -> str:
    seconds = (moment.astimezone(UTC) - datetime.now(UTC)).total_seconds()
    for unit, length in _SPANS:
        if count := round(abs(seconds)) // length:
            span = f"{count} {unit}{'s' if count > 1 else ''}"
            return f"in {span}" if seconds > 0 else f"{span} ago"
    return "now"
