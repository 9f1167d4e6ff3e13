"""An LMSP response as OpenAI's response object."""

from appliance.dialects.openai.responses.items import output_item
from appliance.dialects.results import logprob_objects
from appliance.protocol.base import JsonObject
from appliance.protocol.errors import ProblemDetails
from appliance.protocol.items import Message
from appliance.protocol.requests import NamedTool, OutputFormat, ResponseRequest
from appliance.protocol.responses import Response, Usage


def response_object(request: ResponseRequest, response: Response, background: bool) -> JsonObject:
    status = status_of(response)
    ended = response.status not in ("queued", "running")
    return {
        "id": response.id,
        "object": "response",
        "created_at": int(response.created_at.timestamp()),
        "model": response.model,
        "status": status,
        "background": background,
        "error": _error(response.error) if response.error else None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": _output(response),
        "usage": _usage(response.usage) if ended else None,
        **_echo(request),
    }


def status_of(response: Response) -> str:
    if response.status == "completed" and response.stop_reason == "length":
        return "incomplete"
    return "in_progress" if response.status == "running" else response.status


def last_item_status(response: Response) -> str:
    status = status_of(response)
    return status if status in ("completed", "in_progress") else "incomplete"


def _output(response: Response) -> list[JsonObject]:
    last = len(response.output) - 1
    logprobs = logprob_objects(response.logprobs)
    output = []
    for index, item in enumerate(response.output):
        status = last_item_status(response) if index == last else "completed"
        output.append(output_item(item, response.id, index, status, logprobs))
        if isinstance(item, Message):
            # LMSP keeps one list for the whole answer; it goes with the first message.
            logprobs = []
    return output


def _usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }


def _error(error: ProblemDetails) -> JsonObject:
    """Here `code` is one of a closed list, so the problem's own goes in `type`."""
    by_status = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
    code = by_status.get(error.status, "server_error")
    return {"code": code, "message": error.detail, "param": error.param, "type": error.code}


def _echo(request: ResponseRequest) -> JsonObject:
    """The settings, as they were understood: `tools` holds only what the model was offered."""
    choice = request.tool_choice
    effort = "none" if request.reasoning is False else request.reasoning
    return {
        "instructions": request.instructions,
        "tools": [{"type": "function", **tool.model_dump()} for tool in request.tools],
        "tool_choice": (
            {"type": "function", "name": choice.name} if isinstance(choice, NamedTool) else choice
        ),
        "parallel_tool_calls": request.parallel_tool_calls,
        "text": {"format": _format(request.format)},
        "reasoning": {"effort": effort if isinstance(effort, str) else None, "summary": None},
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_logprobs": request.logprobs,
        "max_output_tokens": request.max_output_tokens,
        "truncation": request.truncation or "disabled",
        "store": request.store,
        "previous_response_id": request.previous_response_id,
        "metadata": request.metadata,
    }


def _format(output: OutputFormat) -> JsonObject:
    if output.json_schema is None:
        return {"type": "text" if output.type == "text" else "json_object"}
    return {"type": "json_schema", "name": "answer", "schema": output.json_schema, "strict": True}


def deletion(response_id: str) -> JsonObject:
    return {"id": response_id, "object": "response", "deleted": True}
