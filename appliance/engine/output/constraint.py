"""Holding tokens to a grammar, with llguidance."""

import re
from itertools import accumulate

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from appliance.engine.native.vocabulary import Vocabulary
from appliance.engine.output.markers import Markers
from appliance.engine.output.schemas import MAX_PROPERTIES
from appliance.protocol.errors import Problem

# Added to the logits: a row for each value of a byte of the mask. Faster than indexing by bits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
BIAS_BY_BYTE = np.where(_BITS, 0, -np.inf).astype(np.float32)

# At an object's first key, the parser holds four items for each optional property.
MAX_ITEMS_IN_ROW = 8 * MAX_PROPERTIES

# Tokenising after this keeps SentencePiece from putting a space first. It merges with nothing.
SENTINEL = "\x02"


class _Tokens:
    """The vocabulary as llguidance asks for it.

    A family's markers are plain text to the grammar, and where it forces one, the marker's own
    token is chosen. The `hidden` control tokens match no text, so a grammar never allows them.
    """

    def __init__(
        self, vocabulary: Vocabulary, markers: dict[bytes, int], hidden: frozenset[int]
    ) -> None:
        self._vocabulary = vocabulary
        self.tokens = [vocabulary.piece(token) for token in range(vocabulary.size)]
        self.special_token_ids = sorted(hidden | vocabulary.end_tokens)
        self.eos_token_id = min(vocabulary.end_tokens)
        self.bos_token_id = vocabulary.bos
        self._markers = markers
        longest_first = sorted(markers, key=len, reverse=True)
        self._marker = re.compile(b"(%b)" % (b"|".join(map(re.escape, longest_first)) or b"(?!)"))
        self._sentinel = len(vocabulary.tokenize(SENTINEL))
        self._bytes = {
            piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1
        }

    def __call__(self, text: bytes) -> list[int]:
        return [token for part in self._marker.split(text) if part for token in self._spell(part)]

    def _spell(self, text: bytes) -> list[int]:
        if text in self._markers:
            return [self._markers[text]]
        tokens = self._vocabulary.tokenize(SENTINEL + text.decode())[self._sentinel :]
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        # The tokenizer changed the text, as SentencePiece does with its own sign for a space.
        return [self._bytes[byte] for byte in text if byte in self._bytes]


class Lexicon:
    """A model's tokens, ready for grammars. It takes about a second for a large vocabulary."""

    def __init__(
        self, vocabulary: Vocabulary, markers: frozenset[int], hidden: frozenset[int]
    ) -> None:
        self.piece = vocabulary.piece
        self.markers = {self.piece(token): token for token in markers - vocabulary.end_tokens}
        self._marker_bytes = Markers(marker.decode("latin-1") for marker in self.markers)
        tokens = TokenizerWrapper(_Tokens(vocabulary, self.markers, hidden))
        self._tokenizer = LLTokenizer(tokens, eos_token=sorted(vocabulary.end_tokens))

    def compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(max_items_in_row=MAX_ITEMS_IN_ROW, verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0].rpartition("JSON schema: ")[2][:300]
            detail = f"No output can be held to the schema: {reason}. Change it."
            raise Problem("invalid_schema", detail)
        return matcher

    def before_half_marker(self, text: bytes) -> int:
        """The length of the text, less the start of a marker at its end."""
        return self._marker_bytes.undecided(text.decode("latin-1"))


class Grammar:
    """Compiled once for many answers. Raises `invalid_schema`."""

    def __init__(self, source: str, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self.spoilt = False
        """All its matchers share one lexer, and a lexer that has passed a limit fails for good."""
        self._source = source
        self._compiled = lexicon.compile(source)

    def matcher(self) -> LLMatcher:
        if self.spoilt:
            self._compiled, self.spoilt = self.lexicon.compile(self._source), False
        return self._compiled.deep_copy()


class Constraint:
    """One answer's place in a grammar.

    Where two markers that begin alike may follow, llguidance takes that beginning for forced text
    and spells it out, which no model is trained on. So the choice is given back to the model.
    """

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher = grammar.matcher()
        self._lexicon = grammar.lexicon

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self, logits: NDArray[np.float32]) -> None:
        matcher = self._matcher
        allowed = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        self._check()
        bias = BIAS_BY_BYTE.take(allowed, axis=0).ravel()[: len(logits)]
        if (text := matcher.compute_ff_bytes()) and not self._lexicon.before_half_marker(text):
            bias[[t for t in self._lexicon.markers.values() if matcher.validate_tokens([t])]] = 0
        logits += bias

    def forced(self) -> list[int]:
        text = self._matcher.compute_ff_bytes()
        tokens = self._matcher.compute_ff_tokens() if text else []
        room = self._lexicon.before_half_marker(text)
        ends = accumulate(len(self._lexicon.piece(token)) for token in tokens)
        return [token for token, end in zip(tokens, ends, strict=True) if end <= room]

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            self._grammar.spoilt = True
            raise Problem(
                "invalid_output",
                "The output could not be held to the schema any further. Simplify the schema, "
                "above all its patterns, and ban no token that it needs with logit_bias.",
            )
