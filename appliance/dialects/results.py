"""Readings of LMSP's results that every dialect needs."""

import struct

from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Problem, ProblemDetails
from appliance.protocol.items import Reasoning, ToolCall
from appliance.protocol.responses import Choice, Logprob


def reasoning_of(choice: Choice) -> str:
    return "".join(item.text for item in choice.output if isinstance(item, Reasoning))


def calls_of(choice: Choice) -> list[ToolCall]:
    return [item for item in choice.output if isinstance(item, ToolCall)]


def logprob_objects(logprobs: list[Logprob] | None) -> list[JsonObject]:
    """Both APIs give them the fields that LMSP does."""
    return [logprob.model_dump() for logprob in logprobs or ()]


def floats_of(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // 4}f", vector)


def why_unfinished(error: ProblemDetails | None) -> Problem:
    """For work that did not complete. These APIs can tell of a cancellation only as an error."""
    if error:
        return Problem.from_details(error)
    return Problem("cancelled", "The work was cancelled. Send the request again.")
