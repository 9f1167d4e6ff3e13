"""An LMSP request as a streamed `/api/chat` or `/api/generate` request."""

from appliance.dialects.fields import unsupported
from appliance.dialects.openai.outgoing.turns import (
    Turn,
    bare,
    offered_tools,
    sampling_of,
    turns_of,
)
from appliance.protocol.base import JsonObject
from appliance.protocol.models import Model
from appliance.protocol.requests import ResponseRequest

# The others only switch reasoning on and off.
_TAKE_AN_EFFORT = {"gptoss", "gpt-oss"}


def to_body(request: ResponseRequest, model: Model) -> JsonObject:
    """All but `model` and how to load it. Raises `unsupported` for what Ollama would pass over.

    The request must not force a call, for which Ollama has no setting.
    """
    _refuse(request)
    options = sampling_of(request, model.context_length)
    if request.max_output_tokens:
        options["num_predict"] = request.max_output_tokens
    # Left to itself, Ollama drops the start of a prompt that does not fit, and again when the
    # answer fills the context, and tells nobody.
    body: JsonObject = {"stream": True, "truncate": False, "shift": False, "options": options}
    if request.format.type != "text":
        body["format"] = request.format.json_schema or "json"
    if request.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": request.logprobs}
    if request.is_completion:
        gap = {"suffix": request.suffix} if request.suffix else {"raw": True}
        return body | {"prompt": request.input} | gap
    if request.reasoning is not None and model.capabilities.reasoning:
        graded = model.architecture in _TAKE_AN_EFFORT
        body["think"] = request.reasoning if graded else bool(request.reasoning)
    if tools := offered_tools(request):
        body["tools"] = tools
    turns = turns_of(request)
    names = {call.id: call.name for turn in turns for call in turn.calls}
    return body | {"messages": [_message(turn, names) for turn in turns]}


def _refuse(request: ResponseRequest) -> None:
    strict = any(tool.strict for tool in request.callable_tools)
    for asked, name, why in (
        (strict, "tools", "Ollama holds only a forced call to its schema; set strict to false"),
        (request.logit_bias, "logit_bias", "Ollama has no such setting; leave it out"),
        (request.prefill, "prefill", "Ollama cannot be told to continue a message; use raw"),
        (request.is_completion and not request.input, "input", "Ollama takes no empty prompt"),
    ):
        if asked:
            raise unsupported(name, why)


def _message(turn: Turn, names: dict[str, str]) -> JsonObject:
    message: JsonObject = {"role": turn.role, "content": turn.text}
    if images := turn.images:
        message["images"] = list(map(bare, images))
    if turn.reasoning:
        message["thinking"] = "".join(turn.reasoning)
    if turn.calls:
        message["tool_calls"] = [
            {"id": call.id, "function": {"name": call.name, "arguments": call.shown_arguments()}}
            for call in turn.calls
        ]
    if turn.role == "tool":
        message |= {"tool_call_id": turn.call_id, "tool_name": names.get(turn.call_id, "")}
    return message
