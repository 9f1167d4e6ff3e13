"""Breaking streamed prose between words, where a terminal would break it inside them."""

import re

from rich.cells import cell_len

# Longer ones, such as URLs and text in a script without spaces, are not held back.
_LONGEST_WORD = 24


class Wrapper:
    """Holds back at most one word. Fenced code is left alone, so that it can be copied."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._column = 0
        self._gap = ""
        self._word = ""
        self._overlong = False
        self._in_code = False

    def feed(self, text: str) -> str:
        shown = ""
        for piece in re.findall(r"[ \t\n]|[^ \t\n]+", text):
            if piece not in " \t\n":
                self._word += piece
                self._overlong |= cell_len(self._word) > _LONGEST_WORD
                shown += self._release() if self._overlong else ""
                continue
            shown += self._release()
            self._overlong = False
            self._gap += piece
            if piece == "\n":
                shown += self.flush()
        return shown

    def flush(self) -> str:
        """What is held back, at the end of a line."""
        shown = self._release() + self._gap
        self._gap, self._column = "", 0
        return shown

    def _release(self) -> str:
        word, self._word = self._word, ""
        if not word:
            return ""
        self._in_code ^= word.startswith("```") and not self._column
        gap, self._gap = self._gap, ""
        end = self._column + cell_len(gap.expandtabs() + word)
        if end > self._width and gap and self._column and not self._in_code:
            gap, end = "\n", cell_len(word)
        self._column = end % self._width or self._width
        return gap + word
