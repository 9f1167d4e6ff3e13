"""The HTTP face: thin routes for the three interfaces, over the core."""

from quart import Quart, Response, request

from appliance.api import lmsp, ollama, openai, page, service
from appliance.api.context import call
from appliance.api.errors import error_reply
from appliance.api.guard import Guard
from appliance.core import Core
from appliance.network.network import Network


def create_app(core: Core, network: Network) -> Guard:
    app = Quart(__name__, static_folder=None)
    app.url_map.merge_slashes = False
    # An answer may stream for hours. The listeners drop a reader that stalls.
    app.config["RESPONSE_TIMEOUT"] = None
    # The guard limits a body's size, by who sends it, and `bodies` its time.
    app.config["MAX_CONTENT_LENGTH"] = app.config["BODY_TIMEOUT"] = None
    app.before_request(_answer_early)
    app.after_request(_add_headers)
    app.register_error_handler(Exception, error_reply)
    for routes in (service, page, lmsp, openai, ollama):
        app.register_blueprint(routes.blueprint)
    return Guard(app, core, network)


async def _answer_early() -> Response | None:
    if refusal := call().refusal:
        raise refusal
    if request.method == "OPTIONS" and call().visitor.origin:
        asked = request.headers.get("Access-Control-Request-Headers", "authorization")
        allowed = {
            "Access-Control-Allow-Methods": "GET, POST, DELETE",
            "Access-Control-Allow-Headers": asked,
            "Access-Control-Max-Age": "600",
        }
        return Response(status=204, headers=allowed)
    return None


async def _add_headers(response: Response) -> Response:
    response.headers.setdefault("Cache-Control", "no-store")
    response.headers["X-Content-Type-Options"] = "nosniff"
    if origin := call().visitor.origin:
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = "Location, Retry-After"
        response.headers.add("Vary", "Origin")
    return response
