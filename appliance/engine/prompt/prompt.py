"""What the engine is given to read."""

from collections.abc import Callable
from dataclasses import dataclass, field

from appliance.engine.native.vision import ContextPointer


@dataclass(frozen=True)
class ImageSpan:
    """One tile of an image, at `tokens[start : start + cells]`. It is read or reused whole."""

    start: int
    cells: int
    positions: int
    """How far it advances the sequence: less than `cells` for M-RoPE models such as Qwen's."""
    evaluate: Callable[[ContextPointer, int, int], None]
    """Given a context, a sequence and its next position, encodes the tile and appends its cells.

    It takes seconds on a CPU, needs `cells` free cells, yields no logits and may raise `Problem`.
    """


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    """One entry for each cell. Never empty, shorter than the context, and the last is a real token.

    An image's cells are negative 32-bit numbers drawn from the hash of its file, so comparing
    prefixes compares images too.
    """
    tail: str = ""
    """How the prompt ends: what the template wrote after the last message, and any prefill."""
    images: list[ImageSpan] = field(default_factory=list)
