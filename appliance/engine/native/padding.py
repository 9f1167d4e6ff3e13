"""Spares an embedding model's step on a CPU the padding that llama.cpp gives it.

Every layer's keys and values are padded to a multiple of 256 tokens and then cast, which takes a
sixth of a short text's step. The padding is masked, so the vectors are the same without it.
"""

import llama_cpp

from appliance.engine.native.graph import Tensor, operation

_tensor = Tensor.from_address
_CHAIN = ("CPY", "PERMUTE", "PAD")
_TOKENS_ADDED = 5
"""Among a PAD's parameters."""


@llama_cpp.ggml_backend_sched_eval_callback  # type: ignore[untyped-decorator]
def on_node(address: int, asking: bool, data: int) -> bool:
    """It wants no node's result, so it is shown all of them before any is computed."""
    node = _tensor(address)
    if node.op == operation("FLASH_ATTN_EXT"):
        keys, values = map(_chain, node.sources[1:3])
        if keys and values:
            _shorten(*keys)
            _shorten(*values)
    return False


def _chain(address: int) -> list[Tensor]:
    """What keys or values have gone through, the last first. Empty unless they were padded."""
    chain = []
    for name in _CHAIN:
        chain.append(tensor := _tensor(address))
        if tensor.op != operation(name):
            return []
        address = tensor.sources[0]
    return chain


def _shorten(cast: Tensor, permuted: Tensor, padded: Tensor) -> None:
    """Their memory is laid out already, and they use less of it."""
    tokens = _tensor(padded.sources[0]).shape[2]
    cast.shape[1] = permuted.shape[1] = padded.shape[2] = tokens
    cast.strides[2] = cast.strides[1] * tokens
    padded.parameters[_TOKENS_ADDED] = 0
