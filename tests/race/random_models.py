"""Write a Q8_0 model of a published shape with random weights, to time what cannot be downloaded.

It costs what the real one does and writes random words, so it says nothing about workloads that
depend on what is written.
"""

import argparse
import re
from dataclasses import dataclass
from math import prod, sqrt
from pathlib import Path

import gguf
import numpy as np

from tests.support import models
from tests.support.llama_source import template_files, vocabulary_file

_BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", 32)])
_BYTE_SPREAD = 74
# As in a trained model, a few hundred tokens then lie within 10 of the best logit.
_LOGIT_SPREAD = 6
# Layers that add little keep the last token in charge, and the text from settling on a few words.
_LAYER_SHARE = 0.2


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    feed_forward: int
    context: int
    experts: int = 0


SHAPES = {
    "135m": Shape(30, 576, 9, 3, 1536, 8192),
    "8b": Shape(32, 4096, 32, 8, 14336, 16384),
    "experts": Shape(12, 2048, 16, 4, 768, 8192, experts=32),
}


def write_random_model(path, name):
    """`135m` has SmolLM2's vocabulary and chat template, and the others have Llama 3's."""
    shape = SHAPES[name]
    writer = gguf.GGUFWriter(path, "qwen3moe" if shape.experts else "llama")
    _describe(writer, shape)
    if name == "135m":
        tokens = _copy_tokenizer(writer, models.starter())
    else:
        tokens = _copy_tokenizer(writer, vocabulary_file("llama-bpe"))
        writer.add_chat_template(template_files()["meta-llama-Llama-3.1-8B-Instruct"].read_text())
    tensors = _tensors(shape, len(tokens))
    for key, size in tensors.items():
        if _is_exact(key):
            writer.add_tensor_info(key, size, np.dtype(np.float32), 4 * prod(size))
        else:
            length = prod(size) // 32 * _BLOCK.itemsize
            writer.add_tensor_info(key, size, _BLOCK, length, gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    is_word = np.array([bool(re.fullmatch("Ġ[a-z]{3,}", token)) for token in tokens])
    for key, size in tensors.items():
        writer.write_tensor_data(_values(random, key, size, is_word))
    writer.close()
    return path


def _describe(writer, shape):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(shape.context)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(4)
        writer.add_expert_feed_forward_length(shape.feed_forward)


def _copy_tokenizer(writer, source):
    """Returns the tokens."""
    fields = gguf.GGUFReader(source).fields
    for key, field in fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    return fields["tokenizer.ggml.tokens"].contents()


def _tensors(shape, vocabulary):
    width, head = shape.width, shape.width // shape.heads
    up, down = (shape.feed_forward, width), (width, shape.feed_forward)
    feed_forward = {"ffn_gate": up, "ffn_up": up, "ffn_down": down}
    layer = dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
    layer |= dict.fromkeys(("attn_q", "attn_output"), (width, width))
    layer |= dict.fromkeys(("attn_k", "attn_v"), (head * shape.kv_heads, width))
    if shape.experts:
        layer |= {f"{key}_exps": (shape.experts, *size) for key, size in feed_forward.items()}
        layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (head,))
        layer["ffn_gate_inp"] = shape.experts, width
    else:
        layer |= feed_forward
    tensors = dict.fromkeys(("token_embd", "output"), (vocabulary, width))
    tensors["output_norm"] = (width,)
    tensors |= {f"blk.{n}.{key}": size for n in range(shape.layers) for key, size in layer.items()}
    return {f"{key}.weight": size for key, size in tensors.items()}


def _is_exact(key):
    return "norm" in key or "gate_inp" in key


def _values(random, key, size, is_word):
    if "norm" in key:
        return np.ones(size, np.float32)
    spread = 1 / sqrt(size[-1])
    if _is_exact(key):
        return random.normal(0, spread, size).astype(np.float32)
    if key == "token_embd.weight":
        spread = 1
    elif key == "output.weight":
        spread *= _LOGIT_SPREAD * is_word[:, None]
    elif "attn_output" in key or "ffn_down" in key:
        spread *= _LAYER_SHARE
    noise = random.bit_generator.random_raw(prod(size) // 32 * _BLOCK.itemsize // 8)
    blocks = noise.view(_BLOCK).reshape(*size[:-1], -1)
    blocks["scale"] = spread / _BYTE_SPREAD
    return blocks.view(np.uint8)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    write_random_model(arguments.file, arguments.shape)
