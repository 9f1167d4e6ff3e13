"""Dropping the oldest turns of a conversation that does not fit.

Where a conversation may be cut depends only on what comes before the cut. So the same cut serves
as the conversation grows by a quarter of the context, and its cached prefix stays of use.
"""

from bisect import bisect_left
from collections.abc import Callable

from appliance.engine.prompt.conversation import Turn
from appliance.engine.prompt.marks import split_at_images

_BYTES_PER_TOKEN = 4
_TURN_BYTES = 5 * _BYTES_PER_TOKEN
_IMAGE_BYTES = 256 * _BYTES_PER_TOKEN
# Text that is this many times the context by estimate is not worth a rendering.
_HOPELESS = 4


def latest_turns(
    turns: list[Turn], context_length: int, fits: Callable[[list[Turn]], bool]
) -> list[Turn]:
    """The longest end that fits, after every system turn. Failing that, the last exchange."""
    sizes = [0 if turn.role == "system" else _size(turn) for turn in turns]
    step = context_length * _BYTES_PER_TOKEN // 4
    hopeless = sum(sizes) - _HOPELESS * context_length * _BYTES_PER_TOKEN
    cuts = [0] if hopeless <= 0 else []
    before = at_last_cut = last_question = 0
    for index, turn in enumerate(turns):
        if turn.role == "user":
            last_question = index
            if before - at_last_cut >= step:
                at_last_cut = before
                cuts += [index] if before >= hopeless else []
        before += sizes[index]

    def after(cut: int) -> list[Turn]:
        return [turn for turn in turns[:cut] if turn.role == "system"] + turns[cut:]

    if cuts[:1] == [0] and fits(turns):
        return turns
    cuts = [cut for cut in cuts if cut]
    first = bisect_left(cuts, True, key=lambda cut: fits(after(cut)))
    return after(cuts[first] if first < len(cuts) else last_question)


def _size(turn: Turn) -> int:
    pieces = (piece for text in turn.texts for piece in split_at_images(text))
    sizes = (len(piece.encode()) if isinstance(piece, str) else _IMAGE_BYTES for piece in pieces)
    return _TURN_BYTES + sum(sizes)
