"""A QR code as lines of a log."""

import segno

_HALF_BLOCKS = {(False, False): " ", (True, False): "▀", (False, True): "▄", (True, True): "█"}


def render(text: str) -> str:
    """Draw the code once for each background.

    The journal drops colours, so a log cannot choose its own, and many scanners read only dark on
    light. It also trims spaces and drops blank lines, so every line starts and ends with ink.
    """
    code = segno.make_qr(text, error="L")
    dark = [[bool(module) for module in row] for row in code.matrix_iter(border=4)]
    light = [[not module for module in row] for row in dark]
    edge = [True] * (len(dark) + 2)
    framed = [edge, *([True, *row, True] for row in dark), edge]
    return "\n".join(
        ["On a light background:", *_lines(framed), "On a dark background:", *_lines(light)]
    )


def _lines(ink: list[list[bool]]) -> list[str]:
    # A code has an odd number of rows, and a character holds two.
    rows = [*ink, ink[-1]]
    return [
        "".join(_HALF_BLOCKS[pair] for pair in zip(upper, lower, strict=True))
        for upper, lower in zip(rows[::2], rows[1::2], strict=True)
    ]
