"""A problem as Ollama prints one."""

from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Problem


def error_body(problem: Problem) -> JsonObject:
    """Clients know only `error`. `code` is the problem's own, for those that want to branch."""
    return {"error": problem.detail, "code": problem.code}
