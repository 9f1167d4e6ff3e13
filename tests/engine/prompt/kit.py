"""Small vocabularies that the tests write, templates of their own, and short ways to ask."""

import tempfile
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import gguf
import pytest

from appliance.engine.native.model import Model
from appliance.engine.prompt import Prompter
from appliance.protocol.errors import Problem
from appliance.protocol.requests import ResponseRequest

DATE = datetime(2031, 3, 14, tzinfo=UTC)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROL = ("<|im_start|>", "<|im_end|>", "[INST]", "[/INST]")
USER_DEFINED = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<table>", "\n\n")
WEATHER = {
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Where."}},
        "required": ["city"],
    },
}


@cache
def small_vocabulary(control=CONTROL, user_defined=USER_DEFINED, *, spaced=False, bos=False):
    """SentencePiece with a few merges. `spaced` puts a space before a text and after a marker."""
    kind = gguf.TokenType
    merged = ["▁", "▁▁", "▁a", "▁t", "th", "▁th", "▁the", "he", "in", "<|", "|>", "▁<"]
    tokens = {
        "<unk>": kind.UNKNOWN,
        **dict.fromkeys(("<s>", "</s>", *control), kind.CONTROL),
        **dict.fromkeys(user_defined, kind.USER_DEFINED),
        **{f"<0x{byte:02X}>": kind.BYTE for byte in range(256)},
        **dict.fromkeys((*map(chr, range(33, 127)), *merged), kind.NORMAL),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "vocabulary.gguf"
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_tokenizer_model("llama")
        writer.add_token_list(list(tokens))
        writer.add_token_types(list(tokens.values()))
        writer.add_token_scores([float(len(token)) for token in tokens])
        writer.add_add_space_prefix(spaced)
        writer.add_add_bos_token(bos)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return Model(path, vocab_only=True).vocabulary


class Asker:
    def __init__(self, template=CHATML, vocabulary=None, projector=None):
        self.vocabulary = vocabulary or small_vocabulary()
        self.prompter = Prompter(self.vocabulary, template, projector)

    def prompt(self, items, *, context=1_000_000, owner="", **fields):
        request = ResponseRequest.model_validate({"model": "m", "input": items, **fields})
        return self.prompter.build(request, DATE, context, owner)

    def text(self, items, **fields):
        return b"".join(map(self.vocabulary.piece, self.prompt(items, **fields).tokens)).decode()

    def markers(self, items, **fields):
        """The special tokens that the model would read, but for those that are only white space."""
        special = self.vocabulary.control_tokens | self.vocabulary.user_defined_tokens
        pieces = (
            self.vocabulary.piece(t) for t in self.prompt(items, **fields).tokens if t in special
        )
        return [piece.decode() for piece in pieces if piece.strip()]

    def refusal(self, items, **fields):
        with pytest.raises(Problem) as caught:
            self.prompt(items, **fields)
        return caught.value


def said(role):
    return lambda content: {"role": role, "content": content}


system, developer, user, assistant = map(said, ("system", "developer", "user", "assistant"))


def thought(text):
    return {"type": "reasoning", "text": text}


def call(arguments='{"city": "Oslo"}', call_id="call_number_one", name="weather"):
    return {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}


def result(content, call_id="call_number_one"):
    return {"type": "tool_result", "call_id": call_id, "content": content}
