"""Turns a schema into one that llguidance takes. `Schema.check` holds what is left out here."""

import json
import re
from copy import deepcopy

from llguidance import LLMatcher

from appliance.engine.output.shapes import IN_PLACE, NESTED, branches, choices_of, nodes, resolve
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
NO_LEAP_SECOND = "^[^:]*:[0-9]{2}:[0-5]"
COMBINING = {*IN_PLACE, "$ref", "dependentRequired", "dependentSchemas", "dependencies"}
DESCRIBING = {*NESTED, "properties", "patternProperties", "pattern"}
# The time to intersect patterns is exponential in their number, and llguidance sets no limit.
MAX_COMBINED_PATTERNS = 8


def for_grammar(schema: JsonObject, keep_patterns: bool) -> JsonObject:
    root = deepcopy(schema)
    parts = list(nodes(root, root))
    for node in parts:
        _state_keys(node, root)
        _relax(node)
    combined = any(map(_combines, parts))
    patterned = [node for node in parts if "pattern" in node]
    if not keep_patterns or (combined and len(patterned) > MAX_COMBINED_PATTERNS):
        for node in patterned:
            del node["pattern"]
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


def _combines(node: JsonObject) -> bool:
    """Whether several schemas may describe one value together."""
    ways = len(node.keys() & COMBINING) + bool(node.keys() & DESCRIBING)
    return ways > 1 or len(node.get("allOf", ())) > 1


def _relax(node: JsonObject) -> None:
    if "pattern" in node:
        node["pattern"] = _without_lookaround(node["pattern"])
    elif node.get("format") in ("time", "date-time"):
        node["pattern"] = NO_LEAP_SECOND
    for kind, keywords in DOUBTFUL:
        probe = {keyword: node[keyword] for keyword in keywords if keyword in node}
        if "patternProperties" in probe:
            probe["patternProperties"] = dict.fromkeys(probe["patternProperties"], True)
        if probe and _is_refused({"type": kind, **probe}):
            for keyword in probe:
                del node[keyword]
            if kind == "object":
                node["additionalProperties"] = True


def _is_refused(schema: JsonObject) -> bool:
    return bool(LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}"))


def _state_keys(node: JsonObject, root: JsonObject) -> None:
    """llguidance skips `propertyNames`, but knows other ways to say the usual ones."""
    if node.keys() & {"properties", "patternProperties"} or "propertyNames" not in node:
        return
    values = node.get("additionalProperties", True)
    names, *others = branches(node["propertyNames"], root)
    if not others and (choices := choices_of(names)):
        node |= {"properties": dict.fromkeys(map(str, choices), values)}
    elif not others and "pattern" in names:
        node |= {"patternProperties": {_without_lookaround(names["pattern"]): values}}
    else:
        return
    node["additionalProperties"] = False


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
    properties = node.get("properties", {})
    needs_more = "minProperties" in node or set(node.get("required", ())) - set(properties)
    if (properties or node.get("patternProperties")) and not needs_more:
        node.setdefault("additionalProperties", False)
