"""A problem as OpenAI prints one."""

from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Problem

_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(problem: Problem) -> JsonObject:
    fallback = "invalid_request_error" if problem.status < 500 else "server_error"
    return {
        "error": {
            "message": problem.detail,
            "type": _TYPE_BY_STATUS.get(problem.status, fallback),
            "param": problem.param,
            "code": problem.code,
        }
    }
