"""The OpenAPI document, generated from the routes and the types that they use."""

import re
from functools import cache
from http import HTTPStatus
from itertools import groupby
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue
from pydantic_core import core_schema

from appliance.api.lmsp.routing import ROUTES, Route
from appliance.api.streaming import SSE
from appliance.protocol.base import Input, JsonObject
from appliance.protocol.description import LMSP_VERSION
from appliance.protocol.errors import STATUS_BY_CODE, ProblemDetails
from appliance.protocol.events import EVENT

_PATH_PARAMETER = re.compile(r"<(?:model:)?(\w+)>")
_EVERYWHERE = (
    "host_not_allowed",
    "origin_not_allowed",
    "peer_not_allowed",
    "https_required",
    "rate_limited",
    "internal_error",
    "store_damaged",
)
_BY_ACCESS = {
    "open": (),
    "device": ("missing_token", "invalid_token"),
    "admin": ("missing_token", "invalid_token", "admin_required"),
}
_WITH_BODY = ("invalid_json", "too_large", "request_timeout")
# The operations that make something, the parameter that names it elsewhere, and where its id is.
_CREATORS = {
    "create_response": ("response_id", "/id"),
    "create_task": ("task_id", "/id"),
    "create_device": ("device_id", "/device/id"),
}


class _Schemas(GenerateJsonSchema):
    """Describes requests as forgivingly as they are read."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        if self.mode == "validation" and issubclass(schema["cls"], Input):
            for name, field in described["properties"].items():
                if (
                    name not in described.get("required", ())
                    and field.get("default", 0) is not None
                ):
                    notes = {
                        key: field.pop(key) for key in ("description", "default") if key in field
                    }
                    described["properties"][name] = {"anyOf": [field, {"type": "null"}], **notes}
        return described

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """Each member must name its tag, unless it is the one that no tag stands for."""
        members = super().tagged_union_schema(schema)["oneOf"]
        tag = schema["discriminator"]
        if isinstance(tag, str):
            return {"oneOf": members, "required": [tag], "properties": {tag: {"type": "string"}}}
        typed = {"required": ["type"], "properties": {"type": {"type": "string"}}}
        return {
            "anyOf": [
                member | typed if "$ref" in member and name != "message" else member
                for name, member in zip(schema["choices"], members, strict=True)
            ]
        }

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@cache
def document() -> JsonObject:
    wanted: list[tuple[str, JsonSchemaMode, TypeAdapter[Any]]] = [
        ("event", "serialization", EVENT),
        ("problem", "serialization", TypeAdapter(ProblemDetails)),
    ]
    for route in ROUTES:
        if body := route.shapes.get("body"):
            wanted.append((route.handler.__name__, "validation", body))
        if route.result:
            wanted.append((route.handler.__name__, "serialization", TypeAdapter(route.result)))
    schemas, shared = TypeAdapter.json_schemas(
        wanted, ref_template="#/components/schemas/{model}", schema_generator=_Schemas
    )
    components = shared["$defs"] | {"Event": schemas["event", "serialization"]}
    components["ProblemDetails"]["properties"]["code"]["enum"] = sorted(STATUS_BY_CODE)
    paths: dict[str, JsonObject] = {}
    for route in ROUTES:
        operations = paths.setdefault(_PATH_PARAMETER.sub(r"{\1}", route.path), {})
        operations[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "LMSP", "version": LMSP_VERSION},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schemas: dict[tuple[str, JsonSchemaMode], Any]) -> JsonObject:
    name = route.handler.__name__
    content: JsonObject = {}
    if route.result:
        content["application/json"] = {"schema": schemas[name, "serialization"]}
    if route.media:
        content[route.media] = {"schema": _server_sent_event()} if route.media == SSE else {}
    success: JsonObject = {"description": HTTPStatus(route.status).phrase, "content": content}
    if name in _CREATORS:
        success["links"] = _links(*_CREATORS[name])
    operation: JsonObject = {
        "operationId": name,
        "summary": route.handler.__doc__,
        "security": [] if route.access == "open" else [{"token": []}],
        "parameters": _parameters(route),
        "responses": {str(route.status): success} | _problems(route),
    }
    if body := schemas.get((name, "validation")):
        operation["requestBody"] = {"content": {"application/json": {"schema": body}}}
    return operation


def _links(parameter: str, pointer: str) -> JsonObject:
    users = (route.handler.__name__ for route in ROUTES if f"<{parameter}>" in route.path)
    parameters = {parameter: f"$response.body#{pointer}"}
    return {name: {"operationId": name, "parameters": parameters} for name in users}


def _server_sent_event() -> JsonObject:
    data = {
        "type": "string",
        "contentMediaType": "application/json",
        "contentSchema": {"$ref": "#/components/schemas/Event"},
    }
    return {
        "description": "One event of the stream. `id` counts up from 1; `event` repeats the type.",
        "type": "object",
        "properties": {"id": {"type": "string"}, "event": {"type": "string"}, "data": data},
    }


def _parameters(route: Route) -> list[JsonObject]:
    parameters: list[JsonObject] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        for name in _PATH_PARAMETER.findall(route.path)
    ]
    for argument, place in (("query", "query"), ("headers", "header")):
        shape = route.shapes.get(argument)
        for name, field in shape.json_schema()["properties"].items() if shape else ():
            # There is no null outside JSON, so of an optional type only the first member counts.
            schema = field.get("anyOf", [field])[0]
            notes = {"description": field["description"]} if "description" in field else {}
            parameters.append({"name": name, "in": place, "schema": schema, **notes})
    return parameters


def _problems(route: Route) -> JsonObject:
    codes = {*route.problems, *_EVERYWHERE, *_BY_ACCESS[route.access]}
    if route.shapes:
        codes.add("invalid_request")
    if "body" in route.shapes:
        codes.update(_WITH_BODY)
    if "<" in route.path:
        codes.add("not_found")
    content = {
        "application/problem+json": {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}
    }
    by_status = groupby(sorted(codes, key=lambda c: (STATUS_BY_CODE[c], c)), STATUS_BY_CODE.get)
    return {
        str(status): {"description": ", ".join(f"`{code}`" for code in group), "content": content}
        for status, group in by_status
    }
