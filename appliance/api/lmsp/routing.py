"""Declares a route once, for both Quart and the OpenAPI document."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_type_hints

from pydantic import BaseModel, TypeAdapter
from quart import Blueprint, Response, request
from werkzeug.routing import PathConverter

from appliance.api.bodies import body, reply
from appliance.api.context import admin
from appliance.protocol.base import validate

PREFIX = "/lmsp/v1"
blueprint = Blueprint("lmsp", __name__, url_prefix=PREFIX)


class _ModelId(PathConverter):
    """It may hold slashes, so it must leave the actions that follow it to their own routes."""

    regex = "[^/].*?(?<!/load)(?<!/unload)"
    part_isolating = False


blueprint.record_once(lambda state: state.app.url_map.converters.update(model=_ModelId))

Handler = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class Route:
    """A handler's parameters `body`, `query` and `headers` are read as their annotations say.

    It returns what it is annotated to, or a finished response that `returns` and `media` describe.
    """

    method: str
    path: str
    handler: Handler
    status: int
    access: Literal["open", "device", "admin"]
    problems: tuple[str, ...]
    returns: type[BaseModel] | None
    media: str | None

    @cached_property
    def shapes(self) -> dict[str, TypeAdapter[Any]]:
        hints = get_type_hints(self.handler, include_extras=True)
        return {n: TypeAdapter(hints[n]) for n in ("body", "query", "headers") if n in hints}

    @property
    def result(self) -> type[BaseModel] | None:
        returned = get_type_hints(self.handler)["return"]
        return returned if issubclass(returned, BaseModel) else self.returns

    async def serve(self, **arguments: Any) -> Response:
        if self.access == "admin":
            admin()
        if shape := self.shapes.get("query"):
            arguments["query"] = validate(shape, request.args.to_dict())
        if shape := self.shapes.get("headers"):
            arguments["headers"] = validate(shape, {k.lower(): v for k, v in request.headers})
        if shape := self.shapes.get("body"):
            arguments["body"] = await body(shape)
        result = await self.handler(**arguments)
        if isinstance(result, Response):
            return result
        return Response(status=204) if result is None else reply(result, self.status)


ROUTES: list[Route] = []


def route(
    call: str,
    *,
    status: int = 200,
    access: Literal["open", "device", "admin"] = "device",
    problems: tuple[str, ...] = (),
    returns: type[BaseModel] | None = None,
    media: str | None = None,
) -> Callable[[Handler], Handler]:
    """`call` is a method and a Quart path. `problems` are the codes particular to the route."""
    method, path = call.split()

    def register(handler: Handler) -> Handler:
        declared = Route(method, path, handler, status, access, problems, returns, media)
        ROUTES.append(declared)
        blueprint.add_url_rule(path, handler.__name__, declared.serve, methods=[method])
        return handler

    return register
