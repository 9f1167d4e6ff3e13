"""Puts a response together from its events."""

from itertools import groupby

from appliance.protocol.events import Delta, ReasoningDelta, TextDelta, ToolCalled
from appliance.protocol.items import Item, Message, Reasoning
from appliance.protocol.responses import Choice, StopReason, Usage


def choice_of(deltas: list[Delta], stop_reason: StopReason | None, *, logprobs: bool) -> Choice:
    output: list[Item] = []
    for kind, run in groupby(deltas, type):
        events = list(run)
        text = "".join(event.delta for event in events if not isinstance(event, ToolCalled))
        if text and kind is ReasoningDelta:
            output.append(Reasoning(text=text))
        elif text:
            output.append(Message(role="assistant", content=text))
        output += [event.call for event in events if isinstance(event, ToolCalled)]
    texts = [delta for delta in deltas if isinstance(delta, TextDelta)]
    return Choice(
        output=output,
        output_text="".join(text.delta for text in texts),
        stop_reason=stop_reason,
        logprobs=[entry for text in texts for entry in text.logprobs or ()] if logprobs else None,
    )


def total_usage(usages: list[Usage]) -> Usage:
    """The choices share one prompt, which counts once."""
    if not usages:
        return Usage()
    return Usage(
        input_tokens=usages[0].input_tokens,
        cached_tokens=min(usage.cached_tokens for usage in usages),
        output_tokens=sum(usage.output_tokens for usage in usages),
        reasoning_tokens=sum(usage.reasoning_tokens for usage in usages),
    )
