"""What the supported architectures have in common."""

from typing import Annotated

from gguf import MODEL_ARCH, GGUFWriter, get_tensor_name_map
from gguf.utility import LocalTensor
from msgspec import Meta, Struct

from appliance.engine.convert.checkpoint import Unconvertible, Weights, weights_of

Size = Annotated[int, Meta(ge=1, le=2**24)]


class Transformer(Struct):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Meta(ge=1, le=512)]
    num_attention_heads: Size
    max_position_embeddings: Size


def add_shape(writer: GGUFWriter, config: Transformer, context: int) -> None:
    writer.add_context_length(context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)


def named_weights(
    tensors: dict[str, LocalTensor], architecture: MODEL_ARCH, config: Transformer
) -> dict[str, Weights]:
    """The tensors under llama.cpp's names. One that has no place there would change the result."""
    names = get_tensor_name_map(architecture, config.num_hidden_layers)
    weights = {}
    for name, tensor in tensors.items():
        renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if renamed is None:
            raise Unconvertible(f"the tensor {name} is no part of its architecture")
        weights[renamed] = weights_of(name, tensor)
    layers = (f"blk.{layer}.ffn_down" for layer in range(config.num_hidden_layers))
    for needed in ("token_embd", *layers):
        if f"{needed}.weight" not in weights:
            raise Unconvertible(f"its weights are incomplete: {needed} is missing")
    return weights
