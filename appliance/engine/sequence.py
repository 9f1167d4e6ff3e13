"""A job as the scheduler and the cache see it: tokens, and how many of them are computed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol


class Span(Protocol):
    """An image's cells, which are read and reused whole."""

    @property
    def start(self) -> int: ...
    @property
    def cells(self) -> int: ...
    @property
    def positions(self) -> int: ...


@dataclass(eq=False)
class Sequence:
    owner: str
    tokens: list[int]
    """The prompt and then the answer, one entry for each cell."""
    prompt_length: int
    limit: int
    """The length at which the answer is cut."""
    persistent: bool = False
    """Whether it may reach the disk."""
    repeatable: bool = False
    """Kernels round differently by a step's size, so timing must not choose its answer's steps."""
    images: Iterable[Span] = ()
    computed: int = 0
    cached: int | None = None
    """How much of the prompt was found computed when it first started."""
    stops: set[int] = field(default_factory=set)
    """Lengths at which a step must end, for a checkpoint or for others that share them."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def position(self, length: int) -> int:
        """The model's position after `length` cells. With M-RoPE an image takes fewer."""
        return length - sum(i.cells - i.positions for i in self.images if i.start < length)

    def boundary(self, length: int) -> int:
        """The greatest length up to this one that does not split an image."""
        return next((i.start for i in self.images if 0 < length - i.start < i.cells), length)

    def image_ahead(self) -> Span | None:
        return next((image for image in self.images if image.start >= self.computed), None)


def common_prefix(one: list[int], other: list[int]) -> int:
    """Compares slices, which runs in C."""
    length, end = 0, min(len(one), len(other))
    for stride in (512, 32, 1):
        while length + stride <= end and (
            one[length : length + stride] == other[length : length + stride]
        ):
            length += stride
    return length
