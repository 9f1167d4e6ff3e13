"""Scanning the QR codes in a log, as a phone would from a terminal."""

import re
import shutil
import subprocess

from tests.support.needs import require

_CELL = 6
_HALVES = {"▀": (1, 0), "▄": (0, 1), "█": (1, 1)}


def scan(log, *, dark_terminal):
    """Draw the lines that hold blocks, prefixes and all, and return what zbarimg reads."""
    require(shutil.which("zbarimg"), "zbarimg (zbar-tools)")
    lines = [line if re.search("[▀▄█]", line) else "" for line in ["", *log.splitlines(), ""]]
    width = max(map(len, lines)) + 2
    ink, paper = (b"\xe0", b"\x10") if dark_terminal else (b"\x10", b"\xf8")
    rows = [
        b"".join(
            (ink if _HALVES.get(character, (0, 0))[half] else paper) * _CELL
            for character in f" {line}".ljust(width)
        )
        * _CELL
        for line in lines
        for half in (0, 1)
    ]
    picture = f"P5 {width * _CELL} {len(rows) * _CELL} 255\n".encode() + b"".join(rows)
    # Many phones read only dark on light, so zbarimg is not to try the inverse either.
    command = ["zbarimg", "-q", "--raw", "--nodbus", "-Sdisable", "-Sqr.enable"]
    command += ["-Stest-inverted=0", "pgm:-"]
    return (
        subprocess.run(command, input=picture, capture_output=True, check=False)
        .stdout.decode()
        .split()
    )
