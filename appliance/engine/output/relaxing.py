"""Turns a schema into one that llguidance takes. `Schema.check` holds what is left out here."""

import json
import re
from copy import deepcopy

from llguidance import LLMatcher

from appliance.engine.output.schemas import IN_PLACE, nodes
from appliance.engine.output.shapes import resolve
from appliance.protocol.base import JsonObject

# One fixed way to space JSON, the one that models see most: the grammar then forces every key.
OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    # Skips the keywords and formats that llguidance lacks.
    "lenient": True,
}

# Keywords that llguidance refuses with some values. Each group is kept or left out as one.
DOUBTFUL = (
    ("string", ("pattern",)),
    ("number", ("maximum", "exclusiveMaximum")),
    ("number", ("minimum", "exclusiveMinimum")),
    ("number", ("multipleOf",)),
    ("object", ("patternProperties",)),
)
PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)
COMBINING = {*IN_PLACE, "$ref", "dependentRequired", "dependentSchemas", "dependencies"}


def for_grammar(schema: JsonObject) -> JsonObject:
    root = deepcopy(schema)
    parts = list(nodes(root, root))
    for node in parts:
        _relax(node)
    combined = any(
        len(node.get("allOf", ())) > 1 or ("properties" in node and node.keys() & COMBINING)
        for node in parts
    )
    for node in () if combined else parts:
        _close(node)
    return root


def standalone(schema: JsonObject, root: JsonObject) -> str:
    """A part of `root` with just the definitions that it needs, as `%json` takes it."""
    names: dict[str, str] = {}
    waiting: list[str] = []

    def copied(part: JsonObject | bool) -> JsonObject | bool:
        if isinstance(part, bool):
            return part
        copy = deepcopy({key: part[key] for key in part if key not in ("$defs", "definitions")})
        for node in nodes(copy):
            if reference := node.get("$ref"):
                if reference not in names:
                    names[reference] = str(len(names))
                    waiting.append(reference)
                node["$ref"] = f"#/$defs/{names[reference]}"
        return copy

    top, definitions = copied(schema), {}
    assert isinstance(top, dict)
    while waiting:
        reference = waiting.pop()
        definitions[names[reference]] = copied(resolve(reference, root))
    return json.dumps({**top, "$defs": definitions, "x-guidance": OPTIONS})


def _relax(node: JsonObject) -> None:
    if "pattern" in node:
        node["pattern"] = _without_lookaround(node["pattern"])
    for kind, keywords in DOUBTFUL:
        probe = {keyword: node[keyword] for keyword in keywords if keyword in node}
        if "patternProperties" in probe:
            probe["patternProperties"] = dict.fromkeys(probe["patternProperties"], True)
        if probe and LLMatcher.validate_grammar(json.dumps({"type": kind, **probe})):
            for keyword in probe:
                del node[keyword]
            if kind == "object":
                node["additionalProperties"] = True


def _without_lookaround(pattern: str) -> str:
    kept = []
    depth = 0
    for part in PATTERN_PART.findall(pattern):
        if depth:
            depth += part.startswith("(") - (part == ")")
        elif part.startswith("(?"):
            depth = 1
        elif part not in (r"\b", r"\B"):
            kept.append(part)
    return "".join(kept)


def _close(node: JsonObject) -> None:
    """A schema that lists properties rarely wants others, and a model would invent them."""
    properties = node.get("properties")
    invites_more = node.keys() & {"patternProperties", "minProperties", "propertyNames"}
    if properties and not invites_more and set(node.get("required", ())) <= set(properties):
        node.setdefault("additionalProperties", False)
