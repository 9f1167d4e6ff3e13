"""Tokenising a prompt so that only the template's markers count as markers.

llama.cpp reads user-defined tokens in any text, and a prompt tokenised message by message gets
other ids than the model was trained on. So a request's text is marked before it is rendered, at
every character that could begin or end a marker. The rendered prompt is then tokenised whole, but
for a cut inside each marker that spans a mark. It does not matter how a template trims, joins or
rewrites the text on the way.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, groupby
from os.path import commonprefix
from typing import Any

from appliance.engine.native.vocabulary import Vocabulary
from appliance.engine.prompt.marks import FOREIGN, escape_marks, split_at_foreign, without_marks

# Gemma has user-defined tokens for these, and was trained on them as parts of ordinary text.
_HTML_TAG = re.compile(
    r"</?(a|b|bbox|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span"
    r"|strong|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
_PUNCTUATION = re.compile(r"[^\w\s▁]")
# A text without the signs around it: `im_end` in `<|im_end|>`.
_WORDS = re.compile(r"\w(?:.*\w)?", re.DOTALL)
# Templates look these up in a tool's schema, so they must arrive unmarked.
_SCHEMA_WORDS = frozenset({
    "array", "boolean", "default", "description", "enum", "format", "integer", "items", "null",
    "number", "object", "properties", "required", "string", "title", "type",
})  # fmt: skip
_LONGEST_WORDS = 64

# llama.cpp's time is quadratic in the markers of one text, and its regular expressions recurse
# once a character. So it is given stretches, which end where no token reaches across.
_SHORTEST_STRETCH, _LONGEST_STRETCH = 512, 8192
_WORD_END = re.compile(r"(?<=[^\W\d_])[ \n,，。]")
_REMEMBERED_STRETCHES = 512
# It merges with nothing, so it can take the space that SentencePiece puts before a text.
_LEAD = "\U0010fffd"
# Prose has about four characters to a token, and indented code rarely twice that.
_ALWAYS_COUNTED, _CHARACTERS_PER_CELL = 2**19, 16


class TooLong(Exception):
    """A prompt does not fit. The message is its count of tokens, as closely as it is known."""


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        markers = _markers(vocabulary)
        self._marker = re.compile(_any_of(markers) if markers else "(?!)")
        self._longest = max(map(len, markers), default=0)
        self._marked = _edges(markers)
        self._words = {words[0] for words in map(_WORDS.search, markers) if words} - _SCHEMA_WORDS
        spaced = b"".join(map(vocabulary.piece, vocabulary.tokenize("a"))).startswith(b" ")
        self._lead = vocabulary.tokenize(_LEAD) if spaced else []
        self._remembered = lru_cache(_REMEMBERED_STRETCHES)(self._tokenize_stretch)

    def mark(self, text: str) -> str:
        """A request's text, fit to be given to a template."""
        # A template may put brackets around a name, as in `<name>value</name>`.
        words = _WORDS.search(text) if len(text) <= _LONGEST_WORDS else None
        if words and words[0] in self._words:
            pieces = text[: words.end()], text[words.end() :]
            return FOREIGN.join(map(self._with_edges_marked, pieces))
        return self._with_edges_marked(text)

    def mark_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.mark(key): self.mark_json(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.mark_json(inner) for inner in value]
        return self.mark(value) if isinstance(value, str) else value

    def tokenize(self, marked: str, owner: str) -> list[int]:
        """What an owner has sent before is not tokenised again; another owner cannot tell."""
        tokens: list[int] = []
        for piece in self._cut_forged_markers(marked):
            for stretch in self._stretches(piece):
                tokens += self._remembered(stretch, bool(tokens), owner)
        return tokens

    def with_one_bos(self, tokens: list[int]) -> list[int]:
        """A prompt's first tokens. The template may have written the BOS token, or may not."""
        bos = self._vocabulary.bos
        if bos is None or tokens[:1] == [bos] or (tokens and not self._vocabulary.adds_bos):
            return tokens
        return [bos, *tokens]

    def refuse_hopeless(self, texts: list[str], context_length: int) -> None:
        """Raise `TooLong` for texts, marked or not, whose tokens are not worth counting."""
        length = sum(len(text) - text.count(FOREIGN) for text in texts)
        if length > max(_ALWAYS_COUNTED, _CHARACTERS_PER_CELL * context_length):
            longest = max(texts, key=len)
            start = max(len(longest) - _LONGEST_STRETCH, 0) // 2
            sample = without_marks(longest[start : start + _LONGEST_STRETCH]) or " "
            estimate = len(self._vocabulary.tokenize(sample)) * length // len(sample)
            raise TooLong(f"about {max(estimate, context_length)}")

    def forget(self) -> None:
        self._remembered.cache_clear()

    def _with_edges_marked(self, text: str) -> str:
        text = escape_marks(text)
        for edge, marked in self._marked:
            text = text.replace(edge, marked)
        return text

    def _cut_forged_markers(self, marked: str) -> Iterator[str]:
        between = split_at_foreign(marked)
        text = "".join(between)
        marks = list(accumulate(map(len, between)))
        start = position = 0
        while len(marks) > 1 and (match := self._marker.search(text, position)):
            mark = marks[bisect_right(marks, match.start())]
            if start < mark < match.end():
                yield text[start:mark]
                start = mark
            position = match.start() + 1
        yield text[start:]

    def _stretches(self, text: str) -> Iterator[str]:
        start = 0
        while start < len(text):
            end = start + _LONGEST_STRETCH
            cut = self._marker.search(text, start + _SHORTEST_STRETCH, end + self._longest)
            if not cut and end < len(text):
                cut = _WORD_END.search(text, start + _LONGEST_STRETCH // 2, end)
            end = cut.start() if cut else end
            yield text[start:end]
            start = end

    def _tokenize_stretch(self, text: str, continues: bool, owner: str) -> "array[int]":
        lead = self._lead if continues else []
        tokens = self._vocabulary.tokenize(_LEAD + text if lead else text, controls=True)
        return array("i", tokens[len(lead) :])


def _markers(vocabulary: Vocabulary) -> list[str]:
    """The special tokens that give a prompt its structure, sorted. The others are mere text."""

    def texts(tokens: frozenset[int]) -> set[str]:
        found = (vocabulary.piece(token).decode(errors="replace") for token in tokens)
        return {text for text in found if len(text.strip()) > 1}

    user_defined = texts(vocabulary.user_defined_tokens)
    return sorted(
        texts(vocabulary.control_tokens)
        | {text for text in user_defined if _PUNCTUATION.search(text)}
        - {text for text in user_defined if _HTML_TAG.fullmatch(text)}
    )


def _edges(markers: list[str]) -> list[tuple[str, str]]:
    """What to replace in a request's text, and by what, so that any marker in it spans a mark."""
    # Readers of a prompt's tail look for `<think>` and `[THINK]`, be they tokens or not.
    edges = {("<", "<" + FOREIGN), ("[", "[" + FOREIGN)}
    for marker in markers:
        signs = list(_PUNCTUATION.finditer(marker))
        if not signs:
            edges.add((marker, marker[0] + FOREIGN + marker[1:]))
            continue
        first, last = signs[0], signs[-1]
        if first.end() < len(marker):
            edges.add((first[0], first[0] + FOREIGN))
        if last.start() > 0:
            edges.add((last[0], FOREIGN + last[0]))
    return sorted(edges)


def _any_of(texts: list[str]) -> str:
    """A pattern for the longest of some sorted texts, as a tree: a vocabulary has thousands."""
    shared = commonprefix(texts)  # noqa: RUF071 - these are not paths
    if len(texts) == 1:
        return re.escape(shared)
    rests = (text[len(shared) :] for text in texts)
    branches = [_any_of(list(group)) for _, group in groupby(rests, lambda rest: rest[:1])]
    return f"{re.escape(shared)}(?:{'|'.join(reversed(branches))})"
