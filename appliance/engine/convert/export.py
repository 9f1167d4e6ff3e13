"""Writes a checkpoint as one GGUF file."""

from collections.abc import Callable
from math import prod
from pathlib import Path

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGML_QUANT_VERSION,
    GGMLQuantizationType,
    GGUFWriter,
    LlamaFileType,
    quantize,
)

from appliance.engine.convert.bert import add_bert
from appliance.engine.convert.checkpoint import Checkpoint, Unconvertible, Weights, blaming
from appliance.engine.convert.llama import add_llama
from appliance.engine.convert.messages import Convert
from appliance.engine.convert.tokenizer import add_tokenizer

_ARCHITECTURES = {"llama": add_llama, "bert": add_bert}
# llama.cpp adds these to activations directly, which takes 32-bit floats.
_FULL_PRECISION = {"position_embd.weight", "token_types.weight"}


def convert(order: Convert, progress: Callable[[int, int], None]) -> None:
    """`progress` gets the bytes written and the bytes to write, after each tensor.

    Raises `Unconvertible`, or `OSError` if the file cannot be written.
    """
    checkpoint = Checkpoint(Path(order.folder))
    writer = GGUFWriter(order.target, order.architecture)
    writer.add_name(order.name)
    writer.add_file_type(LlamaFileType[f"MOSTLY_{order.quantization}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    with blaming("config.json, or the shape of its weights"):
        tensors = _ARCHITECTURES[order.architecture](writer, checkpoint)
    with blaming("tokenizer.json or tokenizer_config.json"):
        add_tokenizer(writer, checkpoint, tensors["token_embd.weight"].shape[0])

    wanted = GGMLQuantizationType[order.quantization]
    kinds = {key: _storage(key, weights, wanted) for key, weights in tensors.items()}
    sizes = {key: _size(weights, kinds[key]) for key, weights in tensors.items()}
    for key, weights in tensors.items():
        writer.add_tensor_info(key, weights.shape, np.dtype(np.float32), sizes[key], kinds[key])
    writer.write_header_to_file()
    with blaming("config.json or tokenizer_config.json"):  # Values are checked as they are written.
        writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    written, total = 0, sum(sizes.values())
    for key in kinds:
        # Dropping each tensor unmaps its part of the source.
        writer.write_tensor_data(_encoded(key, tensors.pop(key), kinds[key]))
        written += sizes[key]
        progress(written, total)
    writer.close()


def _storage(key: str, weights: Weights, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    if len(weights.shape) == 1 or key in _FULL_PRECISION:
        return GGMLQuantizationType.F32
    whole_blocks = weights.shape[-1] % GGML_QUANT_SIZES[wanted][0] == 0
    return wanted if whole_blocks else GGMLQuantizationType.F16


def _size(weights: Weights, kind: GGMLQuantizationType) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    return prod(weights.shape) // block_values * block_bytes


def _encoded(key: str, weights: Weights, kind: GGMLQuantizationType) -> np.ndarray:
    parts = []
    for values in weights.slices():
        if not np.isfinite(values).all():
            raise Unconvertible(f"{key} holds values that are not numbers")
        parts.append(quantize(values, kind))
    return np.concatenate(parts)
