"""`tokenizer.json` as llama.cpp's vocabulary: byte-level BPE, SentencePiece or WordPiece."""

import re
from collections.abc import Iterator

from gguf import GGUFWriter, SpecialVocab, TokenType
from msgspec import Struct

from appliance.engine.convert.checkpoint import Checkpoint, Unconvertible

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_BAR_MARKER = re.compile("<[|｜].*[|｜]>")
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
)
_BLANKS = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp cannot run a model's own rules for splitting text. It has each known set under a name.
_SPLITTERS: dict[tuple[str, ...], str] = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BLANKS,): "llama-bpe",
    (_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BLANKS,): "qwen2",
    (_CASED_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _BLANKS,): "tekken",
}


class _Step(Struct):
    """A normaliser or a pre-tokeniser, or a sequence of them."""

    type: str
    normalizers: list["_Step"] = []
    pretokenizers: list["_Step"] = []
    pattern: dict[str, str] = {}
    individual_digits: bool = False
    use_regex: bool = True
    add_prefix_space: bool = False
    prepend_scheme: str = "always"
    lowercase: bool = True
    strip_accents: bool | None = None

    def flattened(self) -> Iterator["_Step"]:
        if self.type != "Sequence":
            yield self
        for step in self.normalizers + self.pretokenizers:
            yield from step.flattened()


class _AddedToken(Struct):
    id: int
    content: str
    special: bool = False


class _Model(Struct):
    vocab: dict[str, int]
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool = False


class _Tokenizer(Struct):
    model: _Model
    added_tokens: list[_AddedToken] = []
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None

    def steps(self) -> list[_Step]:
        stages = filter(None, (self.normalizer, self.pre_tokenizer))
        return [step for stage in stages for step in stage.flattened()]


class _Generation(Struct):
    eos_token_id: int | list[int] | None = None


def add_tokenizer(writer: GGUFWriter, checkpoint: Checkpoint, size: int) -> None:
    """`size` is the number of rows in the model's token embedding."""
    tokenizer = checkpoint.read("tokenizer.json", _Tokenizer)
    texts, types = _tokens(tokenizer, size)
    special = SpecialVocab(checkpoint.folder, n_vocab=size)
    special.add_special_token.setdefault("bos", False)
    if any(step.type == "BertNormalizer" for step in tokenizer.steps()):
        texts = _add_wordpiece(writer, tokenizer, texts, types)
    elif tokenizer.model.byte_fallback:
        _add_sentencepiece(writer, tokenizer, texts)
    else:
        _add_byte_pairs(writer, tokenizer)
    writer.add_token_list(texts)
    writer.add_token_types(types)
    _add_end_tokens(special, checkpoint, size)
    special.add_to_gguf(writer, quiet=True)


def _tokens(tokenizer: _Tokenizer, size: int) -> tuple[list[str], list[TokenType]]:
    known: dict[int, tuple[str, TokenType]] = {}
    for text, token in tokenizer.model.vocab.items():
        is_byte = tokenizer.model.byte_fallback and _BYTE_TOKEN.fullmatch(text)
        known[token] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in tokenizer.added_tokens:
        is_marker = added.special or _BAR_MARKER.fullmatch(added.content)
        known[added.id] = added.content, TokenType.CONTROL if is_marker else TokenType.USER_DEFINED
    # The embedding is often padded to a round size.
    tokens = [known.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)]
    return [text for text, _ in tokens], [kind for _, kind in tokens]


def _merges(tokenizer: _Tokenizer) -> list[str]:
    return [rule if isinstance(rule, str) else " ".join(rule) for rule in tokenizer.model.merges]


def _add_byte_pairs(writer: GGUFWriter, tokenizer: _Tokenizer) -> None:
    rules = []
    for step in tokenizer.steps():
        if step.type == "NFC":
            writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
        elif step.type == "ByteLevel" and not step.add_prefix_space:
            rules += ["words"] * step.use_regex
        elif step.individual_digits:
            rules.append("digits")
        else:
            rules.append(step.pattern.get("Regex", step.type))
    if tuple(rules) not in _SPLITTERS:
        raise Unconvertible("its tokenizer splits text by rules that the converter does not know")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_SPLITTERS[tuple(rules)])
    writer.add_token_merges(_merges(tokenizer))


def _add_sentencepiece(writer: GGUFWriter, tokenizer: _Tokenizer, texts: list[str]) -> None:
    # llama.cpp joins the pair that makes the best-scoring piece, so a score is a merge's rank.
    merges = _merges(tokenizer)
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault(merge.replace(" ", ""), rank)
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in texts])
    writer.add_add_space_prefix(
        any(
            step.type == "Prepend" or (step.type == "Metaspace" and step.prepend_scheme != "never")
            for step in tokenizer.steps()
        )
    )


def _add_wordpiece(
    writer: GGUFWriter, tokenizer: _Tokenizer, texts: list[str], types: list[TokenType]
) -> list[str]:
    """Returns the texts as llama.cpp wants them, with a word's start marked and not its rest."""
    step = next(step for step in tokenizer.steps() if step.type == "BertNormalizer")
    strips = step.lowercase if step.strip_accents is None else step.strip_accents
    writer.add_tokenizer_model("bert")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", step.lowercase)
    writer.add_bool("tokenizer.ggml.normalizer.strip_accents", strips)
    return [
        text if kind != TokenType.NORMAL else text[2:] if text.startswith("##") else _SPACE + text
        for text, kind in zip(texts, types, strict=True)
    ]


def _add_end_tokens(special: SpecialVocab, checkpoint: Checkpoint, size: int) -> None:
    """A chat model may end its turn with a token that only its generation settings name."""
    if not checkpoint.has("generation_config.json"):
        return
    named = checkpoint.read("generation_config.json", _Generation).eos_token_id
    ids = special.special_token_ids
    free_roles = [role for role in ("eos", "eot", "eom") if role not in ids]
    ends = [named] if isinstance(named, int) else named or []
    others = [token for token in ends if token != ids.get("eos") and 0 <= token < size]
    ids.update(zip(free_roles, reversed(others), strict=False))
