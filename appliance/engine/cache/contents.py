"""What a cached conversation holds, and how much of it another may reuse."""

from dataclasses import dataclass, field

from appliance.engine.cache.memory import Memory, State
from appliance.engine.sequence import Sequence, common_prefix

TAIL = 8
"""A follow-up may differ in this many of a prompt's last tokens: templates drop `<think>`."""


@dataclass(eq=False)
class Contents:
    owner: str
    tokens: list[int]
    prompt_length: int
    persistent: bool
    checkpoints: dict[int, State] = field(default_factory=dict)
    """Partial states, by the length at which each was saved."""
    logits: State | None = None
    """Those after the prompt. The same prompt starts from them again, bit for bit."""

    @property
    def extra_bytes(self) -> int:
        return sum(map(len, self.checkpoints.values())) + len(self.logits or b"")

    def supersedes(self, older: "Contents") -> bool:
        """Whether this is the same conversation, further on."""
        if older.owner != self.owner:
            return False
        common = common_prefix(self.tokens, older.tokens)
        return common == len(older.tokens) or (
            common >= older.prompt_length - TAIL and self.prompt_length > older.prompt_length + TAIL
        )


def rewind_floor(memory: Memory, slot: int, once_saved: bool = False) -> int:
    """The lowest position that a slot can be trimmed to and still compute the right logits.

    llama.cpp does not guard this: it trims a sequence whose window is gone and reports success.
    Saving drops whatever lies outside the window.
    """
    held = memory.positions(slot)
    if not memory.rewinds or (once_saved and 0 < memory.window < held.stop):
        return held.stop
    return min(held.stop, held.start + max(memory.window, 1)) if held.start > 0 else 0


def reusable(sequence: Sequence, contents: Contents, floor: int) -> int:
    """How many of a sequence's tokens need no computing, given these contents and their floor."""
    if contents.owner != sequence.owner:  # Or timing would tell one device what another asked.
        return 0
    most = len(sequence.tokens)
    if contents.logits is None or {contents.prompt_length, sequence.prompt_length} != {most}:
        most -= 1  # The last token is computed for its logits.
    length = sequence.boundary(min(most, common_prefix(sequence.tokens, contents.tokens)))
    if sequence.position(length) >= floor:
        return length
    return max((saved for saved in contents.checkpoints if saved <= length), default=0)
