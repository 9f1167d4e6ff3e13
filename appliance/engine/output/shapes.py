"""Questions about a JSON Schema that nobody has checked. A part that makes no sense allows all."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from appliance.protocol.base import JsonObject

# Keywords whose values are schemas: those for the same value, and those for its parts.
IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
IN_PLACE_BY_NAME = ("dependentSchemas", "dependencies")
NESTED = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
NESTED_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")

TYPES = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
    dict: "object",
    list: "array",
}


def type_of(value: object) -> str:
    return TYPES[type(value)]


def resolve(reference: object, root: JsonObject) -> Any:
    """What a pointer into `root` points at, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        if not isinstance(node, dict):
            return None
        node = node.get(step.replace("~1", "/").replace("~0", "~"))
    return node


def in_place(node: JsonObject) -> list[JsonObject]:
    """The schemas in `node` that describe the same value as it does."""
    return _children(node, IN_PLACE, IN_PLACE_BY_NAME)


def _children(node: JsonObject, plain: tuple[str, ...], named: tuple[str, ...]) -> list[JsonObject]:
    found: list[Any] = []
    for keyword in node.keys() & plain:
        found += value if isinstance(value := node[keyword], list) else [value]
    for keyword in node.keys() & named:
        found += value.values() if isinstance(value := node[keyword], dict) else []
    return [child for child in found if isinstance(child, dict)]


def nodes(schema: JsonObject, root: JsonObject | None = None) -> Iterator[JsonObject]:
    """The schema and those in it, each once; with `root`, those that it refers to as well."""
    waiting, seen = [schema], set()
    while waiting:
        node = waiting.pop()
        if id(node) not in seen:
            seen.add(id(node))
            if root is not None and isinstance(target := resolve(node.get("$ref"), root), dict):
                waiting.append(target)
            yield node
            waiting += subschemas(node)


def subschemas(node: JsonObject) -> list[JsonObject]:
    return _children(node, IN_PLACE + NESTED, IN_PLACE_BY_NAME + NESTED_BY_NAME)


def branches(schema: Any, root: JsonObject) -> Iterator[JsonObject]:
    """The alternatives of a schema, behind its references and unions."""
    waiting, seen = [schema], set()
    while waiting:
        node = waiting.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if not isinstance(node, dict):
            yield {}
        elif "properties" in node:
            yield node
        elif "$ref" in node:
            waiting.append(resolve(node["$ref"], root))
        elif isinstance(union := node.get("anyOf") or node.get("oneOf"), list):
            waiting.extend(reversed(union))
        elif isinstance(parts := node.get("allOf"), list) and len(parts) == 1:
            waiting.extend(parts)
        else:
            yield node


def choices_of(branch: JsonObject) -> list[Any] | None:
    """The values, if the schema lists them."""
    choices = [branch["const"]] if "const" in branch else branch.get("enum")
    return choices if isinstance(choices, list) else None


def types_of(schema: Any, root: JsonObject) -> set[str]:
    """The JSON types that a schema allows. An integer counts as a number."""
    types: set[str] = set()
    for branch in branches(schema, root):
        stated = branch.get("type", "object" if "properties" in branch else None)
        listed = stated if isinstance(stated, list) else [stated]
        names = {"number" if name == "integer" else str(name) for name in listed}
        known = set(TYPES.values())
        types |= set(map(type_of, choices_of(branch) or [])) or names & known or known
    return types


def properties_of(schema: JsonObject) -> JsonObject:
    found: JsonObject = {}
    for branch in branches(schema, schema):
        if isinstance(properties := branch.get("properties"), dict):
            found |= properties
    return found


def keys_in(schema: JsonObject) -> set[str]:
    """The names of the properties, at any depth."""
    listed = (node.get("properties") for node in nodes(schema))
    return {key for properties in listed if isinstance(properties, dict) for key in properties}
