"""A model's vocabulary. It lives as long as its model, and any thread may use it."""

import ctypes
from functools import cached_property
from typing import NamedTuple

import llama_cpp

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED


class InfillTokens(NamedTuple):
    prefix: int
    suffix: int
    middle: int


class Vocabulary:
    def __init__(self, pointer: llama_cpp.llama_vocab_p) -> None:
        self.pointer = pointer
        self.size: int = llama_cpp.llama_vocab_n_tokens(pointer)
        self.bos = self._present(llama_cpp.llama_vocab_bos(pointer))
        self.eos = self._present(llama_cpp.llama_vocab_eos(pointer))
        self.adds_bos: bool = llama_cpp.llama_vocab_get_add_bos(pointer) and self.bos is not None
        infill = InfillTokens(
            llama_cpp.llama_vocab_fim_pre(pointer),
            llama_cpp.llama_vocab_fim_suf(pointer),
            llama_cpp.llama_vocab_fim_mid(pointer),
        )
        self.infill = infill if min(infill) >= 0 else None
        self._pieces: dict[int, bytes] = {}

    def tokenize(self, text: str, *, controls: bool = False, framed: bool = False) -> list[int]:
        """`controls` reads control tokens in the text; user-defined ones are read regardless.

        `framed` adds what the model wants around a whole text, such as BERT's [CLS] and [SEP].
        """
        data = text.encode()
        count = -(len(data) + 8)
        while count < 0:  # A negative count is the room that was needed.
            tokens = (llama_cpp.llama_token * -count)()
            count = llama_cpp.llama_tokenize(
                self.pointer, data, len(data), tokens, len(tokens), framed, controls
            )
        return tokens[:count]

    def piece(self, token: int) -> bytes:
        """The token's bytes, which may be part of a character. A special token gives its text."""
        if (piece := self._pieces.get(token)) is None:
            if not 0 <= token < self.size:  # llama.cpp would abort the process.
                raise ValueError(f"the vocabulary has no token {token}")
            length = -64
            while length < 0:
                buffer = ctypes.create_string_buffer(-length)
                length = llama_cpp.llama_token_to_piece(
                    self.pointer, token, buffer, len(buffer), 0, True
                )
            piece = self._pieces[token] = buffer.raw[:length]
        return piece

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end an answer."""
        named = (self.eos, self._present(llama_cpp.llama_vocab_eot(self.pointer)))
        candidates = {*self._special, *(token for token in named if token is not None)}
        return frozenset(t for t in candidates if llama_cpp.llama_vocab_is_eog(self.pointer, t))

    @cached_property
    def control_tokens(self) -> frozenset[int]:
        return frozenset(token for token, kind in self._special.items() if kind & _CONTROL)

    @cached_property
    def user_defined_tokens(self) -> frozenset[int]:
        return frozenset(self._special) - self.control_tokens

    @cached_property
    def _special(self) -> dict[int, int]:
        kinds = (llama_cpp.llama_vocab_get_attr(self.pointer, t) for t in range(self.size))
        return {token: kind for token, kind in enumerate(kinds) if kind & _SPECIAL}

    def _present(self, token: int) -> int | None:
        return token if 0 <= token < self.size else None
