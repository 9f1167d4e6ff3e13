"""What is worked out once for a model."""

import threading
from functools import lru_cache

from appliance.engine.native.vocabulary import Vocabulary
from appliance.engine.output.answer import Answer
from appliance.engine.output.constraint import Lexicon
from appliance.engine.output.demands import Demands, Rulebook
from appliance.engine.output.families import PLAIN, family_of
from appliance.engine.output.parser import Parser
from appliance.engine.output.syntax import Family
from appliance.protocol.requests import ResponseRequest

CACHED_GRAMMARS = 16


class Reader:
    """Thread-safe. `start` may compile a grammar, so call it where prompts are built."""

    def __init__(self, vocabulary: Vocabulary, template: str | None, native_tools: bool) -> None:
        self._vocabulary = vocabulary
        self._family = family_of(template, native_tools)
        described = "\0".join(self._family.strings).encode()
        special = vocabulary.control_tokens | vocabulary.user_defined_tokens
        pieces = {token: vocabulary.piece(token) for token in special}
        self._markers = frozenset(
            t for t in special if pieces[t].strip() and pieces[t] in described
        )
        self._hidden = vocabulary.control_tokens - self._markers
        self._lexicon: Lexicon | None = None
        self._building = threading.Lock()
        self._rulebook = lru_cache(CACHED_GRAMMARS)(self._compile)

    def prepare(self) -> Lexicon:
        """Do the slow part of the first grammar. Call it early, in a thread of its own."""
        with self._building:
            if self._lexicon is None:
                self._lexicon = Lexicon(self._vocabulary, self._markers, self._hidden)
            return self._lexicon

    def start(self, request: ResponseRequest, prompt_tail: str, owner: str = "") -> Answer:
        """Raises `invalid_schema` or `unsupported`."""
        family = PLAIN if request.is_completion else self._family
        demands = Demands.of(request, family, prompt_tail)
        parser = Parser(
            family,
            request.callable_tools,
            prompt_tail,
            continued=request.prefill,
            json_answer=request.format.type != "text",
        )
        rulebook = self._rulebook(demands, family, owner) if demands else None
        # Whoever writes a raw prompt knows the model's markers, and reads them too.
        hidden = frozenset() if request.raw else self._hidden
        return Answer(request, self._vocabulary, hidden, parser, rulebook)

    def forget(self) -> None:
        """Erase the schemas that are remembered, whoever sent them."""
        self._rulebook.cache_clear()

    def _compile(self, demands: Demands, family: Family, _owner: str) -> Rulebook:
        """Cached by owner too, so that timing tells no device which schemas another has sent."""
        return Rulebook(demands, family, self.prepare())
