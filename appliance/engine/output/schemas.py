"""A request's JSON Schema: the limits on it, and the exact check of finished output."""

import json
import re

import jsonschema_rs

from appliance.engine.output.shapes import in_place, nodes, resolve, subschemas
from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Problem

MAX_SCHEMA_CHARACTERS = 256 * 1024
MAX_DEPTH = 48
# llguidance recurses along references and along properties, and can overflow its stack.
MAX_REFERENCE_DEPTH = 600
MAX_PROPERTIES = 1500
MAX_PATTERNS = 256
# Bytes for all the compiled patterns, which bounds the time to compile them too.
PATTERN_MEMORY = 32 * 2**20
# References can make a short schema apply to one value a vast number of times.
MAX_APPLICATIONS = 20_000
MAX_BACKTRACKING = 100_000

# JSON Schema takes 2.0 for an integer here, and llguidance does not.
COUNTS = {bound + what for bound in ("min", "max") for what in ("Items", "Length", "Properties")}
# pydantic's formats that a pattern can state.
FORMAT_PATTERNS = {
    f"uuid{version}": "^H{8}-H{4}-VH{3}-[89abAB]H{3}-H{12}$".replace("H", "[0-9a-fA-F]").replace(
        "V", str(version)
    )
    for version in range(1, 9)
}
# JavaScript and Python read the hyphen of `[\w-.]` as itself, and the validator refuses it.
CLASS_THEN_HYPHEN = re.compile(r"(\\[dsw])-|\\.")


class Schema:
    """Raises `invalid_schema`. `field` is where the request has the schema."""

    def __init__(self, schema: JsonObject, field: str) -> None:
        self._field = field
        text = json.dumps(schema)
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise self._refusal(
                f"it has {len(text)} characters, of {MAX_SCHEMA_CHARACTERS} allowed"
            )
        self.root: JsonObject = json.loads(text)
        applications: dict[int, int] = {}
        for node in nodes(self.root, self.root):
            self._tidy(node)
            self._count(node, applications, 0)
        self._measure_depth()
        self._total(("properties",), MAX_PROPERTIES)
        self._total(("required",), MAX_PROPERTIES)
        patterns = self._total(("pattern", "patternProperties"), MAX_PATTERNS)
        regexes = jsonschema_rs.FancyRegexOptions(
            backtrack_limit=MAX_BACKTRACKING, size_limit=PATTERN_MEMORY // (patterns + 3)
        )
        try:
            self._validator = jsonschema_rs.validator_for(
                self.root,
                validate_formats=True,
                offline=True,
                mask="the value",
                pattern_options=regexes,
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            place = "/".join(map(str, getattr(error, "instance_path", [])))
            reason = str(getattr(error, "message", error))[:300]
            raise self._refusal(f"at #/{place}, {reason}") from None

    def check(self, value: object) -> None:
        """Raise `invalid_output` unless the value is valid."""
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            rule = "/".join(map(str, error.schema_path))
            raise Problem(
                "invalid_output",
                f"The model's output breaks the rule #/{rule} of {self._field}, which could not be "
                "enforced while it wrote. State the rule in the prompt, or try another seed.",
            ) from None

    def _tidy(self, node: JsonObject) -> None:
        # With no ids, every reference is relative to the root.
        for keyword in ("$id", "id", "x-guidance"):
            node.pop(keyword, None)
        pointless = "$ref" in node and not isinstance(resolve(node["$ref"], self.root), dict | bool)
        if pointless or node.keys() & {"$dynamicRef", "$recursiveRef"}:
            raise self._refusal(
                'no reference is fetched, so each must point into the schema, like "#/$defs/Name"'
            )
        for keyword in node.keys() & COUNTS:
            if isinstance(count := node[keyword], float) and count.is_integer():
                node[keyword] = int(count)
        if isinstance(pattern := node.get("pattern"), str):
            node["pattern"] = CLASS_THEN_HYPHEN.sub(
                lambda m: m[1] + r"\-" if m[1] else m[0], pattern
            )
        elif str(node.get("format")) in FORMAT_PATTERNS:
            node["pattern"] = FORMAT_PATTERNS[node.pop("format")]

    def _total(self, keywords: tuple[str, ...], limit: int) -> int:
        found = (node[k] for node in nodes(self.root, self.root) for k in keywords if k in node)
        total = sum(len(part) if isinstance(part, dict | list) else 1 for part in found)
        if total > limit:
            raise self._refusal(f'it has {total} entries of "{keywords[0]}", of {limit} allowed')
        return total

    def _measure_depth(self) -> None:
        """No path through the references is longer than all their targets' depths together."""
        references = {node.get("$ref", "#") for node in nodes(self.root, self.root)}
        total = 0
        for reference in references:
            target = resolve(reference, self.root)
            level, depth, deepest_reference = [target] if isinstance(target, dict) else [], 0, 0
            while level:
                depth += 1
                if any("$ref" in node for node in level):
                    deepest_reference = depth
                level = [child for node in level for child in subschemas(node)]
            total += deepest_reference
            if depth > MAX_DEPTH or total > MAX_REFERENCE_DEPTH:
                raise self._refusal(
                    f"it nests more than {MAX_DEPTH} levels, or {MAX_REFERENCE_DEPTH} by references"
                )

    def _count(self, node: JsonObject, known: dict[int, int], depth: int) -> int:
        """How many schemas apply to a value when this one does."""
        if depth > MAX_DEPTH:
            raise self._refusal(f"its references form a circle, or a chain of over {MAX_DEPTH}")
        if id(node) not in known:
            applied = in_place(node)
            if isinstance(target := resolve(node.get("$ref"), self.root), dict):
                applied.append(target)
            known[id(node)] = 1 + sum(self._count(part, known, depth + 1) for part in applied)
        if known[id(node)] > MAX_APPLICATIONS:
            raise self._refusal(f"it applies more than {MAX_APPLICATIONS} schemas to one value")
        return known[id(node)]

    def _refusal(self, reason: str) -> Problem:
        detail = f"Correct or simplify the JSON Schema in {self._field}: {reason}."
        return Problem("invalid_schema", detail, param=self._field)
