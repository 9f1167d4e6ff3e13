"""The Llama architecture, which Mistral's dense models share."""

from dataclasses import replace
from math import pi

import numpy as np
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType
from msgspec import Struct
from numpy.typing import NDArray

from appliance.engine.convert.checkpoint import Checkpoint, Unconvertible, Weights
from appliance.engine.convert.transformer import Transformer, add_shape, named_weights


class _Rope(Struct):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: float | None = None
    factor: float = 1
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    original_max_position_embeddings: int | None = None


class _Config(Transformer):
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    sliding_window: int | None = None
    tie_word_embeddings: bool = False


def add_llama(writer: GGUFWriter, checkpoint: Checkpoint) -> dict[str, Weights]:
    config = checkpoint.read("config.json", _Config)
    if config.hidden_act != "silu":
        raise Unconvertible(f"its activation is {config.hidden_act}, and Llama's is silu")
    kv_heads = config.num_key_value_heads or config.num_attention_heads
    head_size = config.head_dim or config.hidden_size // config.num_attention_heads
    # llama.cpp's Llama has no sliding window. Within one window the two compute the same.
    context = min(config.max_position_embeddings, config.sliding_window or 2**31)
    add_shape(writer, config, context)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    ignored = ("rotary_emb.inv_freq", *["lm_head.weight"] * config.tie_word_embeddings)
    tensors = {k: tensor for k, tensor in checkpoint.tensors().items() if not k.endswith(ignored)}
    weights = named_weights(tensors, MODEL_ARCH.LLAMA, config)
    if not config.tie_word_embeddings and "output.weight" not in weights:
        raise Unconvertible("it has no output layer")
    for name, tensor in weights.items():
        if ".attn_q." in name or ".attn_k." in name:
            weights[name] = replace(tensor, row_order=_paired(tensor.shape[0], head_size))
    return weights | _add_rope(writer, config, head_size)


def _paired(rows: int, head_size: int) -> NDArray[np.intp]:
    """Transformers rotates a head's first half against its second; llama.cpp, neighbours."""
    return np.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()


def _add_rope(writer: GGUFWriter, config: _Config, head_size: int) -> dict[str, Weights]:
    rope = config.rope_parameters or config.rope_scaling or _Rope()
    kind = rope.rope_type or rope.type
    base = rope.rope_theta or config.rope_theta
    original = rope.original_max_position_embeddings or config.max_position_embeddings
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(base)
    if kind == "llama3":
        # Pairs that turn often in the original context are kept, slow ones stretched.
        turns = original / (2 * pi * base ** (np.arange(0, head_size, 2) / head_size))
        span = rope.high_freq_factor - rope.low_freq_factor
        kept = np.clip((turns - rope.low_freq_factor) / span, 0, 1)
        stretch = 1 / (kept + (1 - kept) / rope.factor)
        return {"rope_freqs.weight": Weights.computed(stretch.astype(np.float32))}
    if kind in {"linear", "yarn"}:
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope.factor)
        writer.add_rope_scaling_orig_ctx_len(original)
    elif kind not in {"default", "dynamic"}:  # Dynamic scaling begins past the trained context.
        raise Unconvertible(f"its rope scaling, {kind}, is unknown to the converter")
    return {}
