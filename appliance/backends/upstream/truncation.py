"""`truncation: "auto"` for a runtime whose tokens cannot be counted here: ask again with less."""

from collections.abc import Iterator

from appliance.protocol.items import Item, Message, Reasoning, TextPart, ToolCall, parts_of
from appliance.protocol.requests import ResponseRequest

_TURN_BYTES = 20
_IMAGE_BYTES = 1024
# A step is a byte for each token of the context, so about a quarter of it. What is longer than
# this many steps cannot fit, and is not sent.
_STEPS = 8


def ever_shorter(request: ResponseRequest, context_length: int | None) -> Iterator[ResponseRequest]:
    """The request, and then, if it allows that, with more and more of its oldest turns dropped.

    System messages and all from the last user message on always stay. The cuts are counted from
    the start, so a follow-up is mostly cut at the same place and finds its prefix in the cache.
    """
    yield request
    if request.truncation != "auto" or isinstance(request.input, str):
        return
    items = request.input
    sizes = [0 if _is_system(item) else _size(item) for item in items]
    total = sum(sizes)
    step = context_length or total // _STEPS
    questions = {
        i for i, item in enumerate(items) if isinstance(item, Message) and item.role == "user"
    }
    last = max(questions, default=0)
    before = at_last_cut = 0
    for index, size in enumerate(sizes):
        if before and index in questions and (before - at_last_cut >= step or index == last):
            at_last_cut = before
            if total - before <= _STEPS * step or index == last:
                kept = [*filter(_is_system, items[:index]), *items[index:]]
                yield request.model_copy(update={"input": kept})
        before += size


def _is_system(item: Item) -> bool:
    return isinstance(item, Message) and item.role in ("system", "developer")


def _size(item: Item) -> int:
    if isinstance(item, Reasoning | ToolCall):
        return len((item.text if isinstance(item, Reasoning) else item.arguments).encode())
    parts = parts_of(item.content)
    sizes = (len(p.text.encode()) if isinstance(p, TextPart) else _IMAGE_BYTES for p in parts)
    return _TURN_BYTES + sum(sizes)
