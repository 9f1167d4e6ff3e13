"""The log: one line an entry on standard output, as text or as JSON.

A caller passes its values as `extra={"facts": {...}}`. They are quoted here, so that nothing a
client sends can start a line or reach the terminal as a control code.
"""

import json
import logging
import re
import sys
import traceback
from datetime import UTC, datetime
from pathlib import Path

_PLAIN = re.compile(r"[\w./:@\[\]%+-]+", re.ASCII)


def start_logging(log_format: str) -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("appliance").setLevel(logging.INFO)
    logging.captureWarnings(True)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        kind = "AUDIT" if record.name == "appliance.audit" else record.levelname
        facts = (f"{key}={_quoted(str(value))}" for key, value in _facts(record).items())
        return " ".join((_time(record), kind, _printable(_message(record)), *facts))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _message(record),
        }
        return json.dumps(entry | _facts(record), default=str)


def _message(record: logging.LogRecord) -> str:
    if record.name.partition(".")[0] == "appliance":
        return record.getMessage()
    # asyncio quotes a failed call's arguments and exception, and pydantic's warnings quote values
    # on their later lines.
    return f"fault in {record.name}" if record.exc_info else record.getMessage().partition("\n")[0]


def _facts(record: logging.LogRecord) -> dict[str, object]:
    facts = {key: value for key, value in getattr(record, "facts", {}).items() if value is not None}
    if record.exc_info and (error := record.exc_info[1]):
        # An exception's own message may quote a prompt, so only its type and its place are told.
        frames = traceback.extract_tb(error.__traceback__)[-6:]
        facts["error"] = type(error).__name__
        facts["at"] = " > ".join(
            f"{'/'.join(Path(f.filename).parts[-2:])}:{f.lineno}" for f in frames
        )
    return facts


def _time(record: logging.LogRecord) -> str:
    return f"{datetime.fromtimestamp(record.created, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _quoted(value: str) -> str:
    return value if _PLAIN.fullmatch(value) else json.dumps(value)


def _printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
