"""Prints a failure in the format of the interface that was called."""

from pydantic_core import to_json
from quart import Response, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from appliance.api.context import call
from appliance.core.feed import as_problem
from appliance.dialects.ollama import errors as ollama
from appliance.dialects.openai import errors as openai
from appliance.protocol.errors import Problem


async def error_reply(error: Exception) -> Response:
    problem = _from_http(error) if isinstance(error, HTTPException) else as_problem(error)
    call().error_code = problem.code
    interface = request.path.split("/")[1]
    dialect = {"v1": openai, "api": ollama}.get(interface)
    response = Response(
        to_json(dialect.error_body(problem) if dialect else problem.details()),
        problem.status,
        content_type="application/json" if dialect else "application/problem+json",
    )
    if problem.retry_after is not None:
        response.headers["Retry-After"] = str(problem.retry_after)
    if problem.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if isinstance(error, MethodNotAllowed):
        response.headers["Allow"] = ", ".join(sorted(error.valid_methods or ()))
    return response


def _from_http(error: HTTPException) -> Problem:
    match error.code:
        case 404:
            return Problem(
                "not_found",
                "Nothing is served at this path. OpenAI clients take a base URL that ends in /v1, "
                "and Ollama clients one with no path; /.well-known/lmsp.json lists them.",
            )
        case 405:
            return Problem("method_not_allowed", "This path takes the methods in the Allow header.")
        case _:
            return Problem("invalid_request", f"{error.name}.", status=error.code)
