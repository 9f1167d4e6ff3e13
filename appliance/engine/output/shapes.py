"""Questions about a JSON Schema that nobody has checked. A part that makes no sense allows all."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from appliance.protocol.base import JsonObject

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


def properties_of(schema: Any, root: JsonObject) -> JsonObject:
    found: JsonObject = {}
    for branch in branches(schema, root):
        if isinstance(properties := branch.get("properties"), dict):
            found |= properties
    return found
