"""What a request demands of its output, as a grammar and as checks of the result."""

import json
from dataclasses import dataclass
from typing import Self

from pydantic_core import from_json

from appliance.engine.output.calls import Call
from appliance.engine.output.constraint import Grammar, Lexicon
from appliance.engine.output.grammar import Turn, grammar_of
from appliance.engine.output.parser import opened_by
from appliance.engine.output.relaxing import for_grammar
from appliance.engine.output.schemas import Schema
from appliance.engine.output.syntax import Family, Reasoning
from appliance.protocol.base import JsonObject
from appliance.protocol.errors import Problem
from appliance.protocol.requests import ResponseRequest

ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class Demands:
    """The key of the cache of grammars, so its schemas are JSON text."""

    open_reasoning: Reasoning | None
    may_reason: bool
    answer: str | None
    tools: tuple[tuple[str, str | None], ...]
    """Names, with the schema of each tool that is held to it."""
    must_call: bool
    parallel: bool

    @classmethod
    def of(cls, request: ResponseRequest, family: Family, prompt_tail: str) -> Self | None:
        """None if the model may write what it likes."""
        must_call = request.must_call
        answer = None
        if request.format.type != "text" and not must_call:
            schema = request.format.json_schema
            answer = json.dumps(ANY_OBJECT if schema is None else schema)
        if request.prefill and (must_call or answer):
            raise Problem(
                "unsupported",
                "An answer that is continued cannot be held to a format or a tool_choice. "
                "Leave out the last assistant message, or those.",
                param="prefill",
            )
        tools = tuple(
            (tool.name, json.dumps(tool.parameters) if must_call or tool.strict else None)
            for tool in request.callable_tools
        )
        forbids_calls = request.tools and not tools
        if not (answer or forbids_calls or any(schema for _, schema in tools)):
            return None
        closers = tuple(kind.then or kind.close for kind in family.reasoning if not family.headers)
        settled = request.reasoning is False or prompt_tail.rstrip().endswith(closers)
        return cls(
            opened_by(prompt_tail, family),
            bool(family.reasoning) and not settled and not request.prefill,
            answer,
            tools,
            must_call,
            request.may_call_several,
        )


class Rulebook:
    """Compiled demands, which many answers share. Raises `invalid_schema`."""

    def __init__(self, demands: Demands, family: Family, lexicon: Lexicon) -> None:
        self._must_call = demands.must_call
        self._answer = Schema(json.loads(demands.answer), "format") if demands.answer else None
        self._tools = {
            name: Schema(json.loads(schema), f"the parameters of the tool {name}")
            for name, schema in demands.tools
            if schema
        }
        try:
            self.grammar = Grammar(grammar_of(family, self._turn(demands, True)), lexicon)
        except Problem:
            # A pattern that llguidance takes alone can be too much for it beside other keywords.
            self.grammar = Grammar(grammar_of(family, self._turn(demands, False)), lexicon)

    def check_call(self, call: Call) -> None:
        if schema := self._tools.get(call.name):
            schema.check(call.arguments)

    def check_answer(self, text: str) -> None:
        """For a complete turn that holds no call."""
        if self._must_call:
            raise Problem("invalid_output", "The model ended without a call. Try another seed.")
        if self._answer:
            try:
                self._answer.check(from_json(text))
            except ValueError:
                raise Problem(
                    "invalid_output",
                    "The answer is not one whole JSON value. Remove any stop string that can occur "
                    "in it, or try another seed.",
                ) from None

    def _turn(self, demands: Demands, keep_patterns: bool) -> Turn:
        return Turn(
            demands.open_reasoning,
            demands.may_reason,
            for_grammar(self._answer.root, keep_patterns) if self._answer else None,
            {name: self._arguments(name, keep_patterns) for name, _ in demands.tools},
            demands.must_call,
            demands.parallel,
        )

    def _arguments(self, name: str, keep_patterns: bool) -> JsonObject:
        if name not in self._tools:
            return ANY_OBJECT
        schema = for_grammar(self._tools[name].root, keep_patterns) | ANY_OBJECT
        if schema.get("properties") == {} and not schema.get("required"):
            schema.setdefault("additionalProperties", False)
        return schema
