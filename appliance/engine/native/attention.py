"""Finds the attention in a step's graph, and has it computed as two products of matrices."""

from ctypes import c_float, c_int64, c_size_t, c_void_p
from dataclasses import dataclass

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from appliance.engine.native.graph import MOST_ADDED, Graph, Tensor, operation
from appliance.engine.native.library import function

_TENSORS_A_LAYER = 16
_tensor = Tensor.from_address
_pointers = (c_void_p,) * 3
_view = function("ggml_view_3d", c_void_p, *_pointers[:2], *(c_int64,) * 3, *(c_size_t,) * 3)
_reshape = function("ggml_reshape_3d", c_void_p, *_pointers[:2], *(c_int64,) * 3)
_contiguous = function("ggml_cont", c_void_p, *_pointers[:2])
_set_rows = function("ggml_set_rows", c_void_p, c_void_p, *_pointers)
_product = function("ggml_mul_mat", c_void_p, *_pointers)
_softmax = function("ggml_soft_max_ext_inplace", c_void_p, *_pointers, c_float, c_float)


@dataclass(frozen=True)
class Geometry:
    layers: int
    heads: int
    kv_heads: int
    width: int
    """Of one head."""

    @property
    def cell_bytes(self) -> int:
        return 2 * 2 * self.layers * self.kv_heads * self.width


@dataclass(frozen=True)
class Operands:
    """A graph keeps their addresses, so each step refills them in place."""

    keys: NDArray[np.float16]
    """By layer, head, column and component."""
    values: NDArray[np.float16]
    """By layer, head, component and column."""
    columns: NDArray[np.int32]
    """Where each token of the step puts its key and its value."""
    mask: NDArray[np.float32]
    """By token and column, for the first columns only. A lone token has a row for each head."""
    scores: NDArray[np.float32]
    """Scratch space that starts a line of the processor's cache, so that no threads share one."""


def survey(graph: Graph, layers: int) -> Geometry | None:
    """None unless every layer attends alike, plainly, to a 16-bit cache of its own."""
    nodes = [_tensor(node) for node in graph.find("FLASH_ATTN_EXT").values()]
    written = _written(graph)
    caches = sum(_tensor(each).name.startswith(b"cache_") for each in written)
    if (len(nodes), caches) != (layers, 2 * layers) or (layers + 1) * _TENSORS_A_LAYER > MOST_ADDED:
        return None
    found = set()
    for layer, node in enumerate(nodes):
        queries, keys, values, mask = (_tensor(source) for source in node.sources[:4])
        _, slope, softcap = node.parameters[:3]
        if slope or softcap or node.sources[4] or mask.name != b"attn_inp_kq_mask":
            return None
        for kind, cache in (("k", keys), ("v", values)):
            if (
                cache.viewed not in written
                or _tensor(cache.viewed).name.decode() != f"cache_{kind}_l{layer}"
                or (cache.type, queries.type) != (llama_cpp.GGML_TYPE_F16, llama_cpp.GGML_TYPE_F32)
                or _tensor(written[cache.viewed]).shape[0] != cache.shape[0] * cache.shape[2]
            ):
                return None
            found.add(Geometry(layers, queries.shape[2], cache.shape[2], cache.shape[0]))
    return found.pop() if len(found) == 1 else None


def mask_of(graph: Graph) -> Tensor:
    return _tensor(_tensor(next(iter(graph.find("FLASH_ATTN_EXT").values()))).sources[3])


def rewrite(graph: Graph, geometry: Geometry, operands: Operands) -> None:
    """Every size of step gets the same nodes: ggml takes graphs of equal count for equal.

    The query heads that share a key head become rows of one product, which then reads it once.
    """
    arena, nodes, written = graph.arena, graph.find("FLASH_ATTN_EXT"), _written(graph)
    heads, kv_heads, width = geometry.heads, geometry.kv_heads, geometry.width
    tokens, capacity = len(operands.columns), operands.values.shape[-1]
    mask_rows, length = operands.mask.shape
    rows = tokens * heads // kv_heads
    memory = _tensor(_tensor(_tensor(next(iter(nodes.values()))).sources[1]).viewed).buffer
    all_keys, all_values, columns, mask = (
        graph.over(array, memory)
        for array in (operands.keys, operands.values, operands.columns, operands.mask)
    )
    scratch = operands.scores.ctypes.data
    mask = _reshape(arena, mask, length, mask_rows, 1)
    layer_bytes, head_bytes, key_bytes, _ = operands.keys.strides
    for layer, (place, address) in enumerate(nodes.items()):
        node, start = _tensor(address), layer * layer_bytes
        queries, old_keys, old_values = node.sources[:3]

        keys = _view(arena, all_keys, width, length, kv_heads, key_bytes, head_bytes, start)
        new = written[_tensor(old_keys).viewed]
        new = _view(arena, new, width, tokens, kv_heads, _tensor(new).strides[1], 4 * width, 0)
        keys = _set_rows(arena, keys, new, columns)

        values = _view(arena, all_values, 1, length, kv_heads * width, 2, 2 * capacity, start)
        new = written[_tensor(old_values).viewed]
        new = _view(arena, new, 1, tokens, kv_heads * width, _tensor(new).strides[1], 4, 0)
        values = _set_rows(arena, values, new, columns)
        values = _view(arena, values, length, width, kv_heads, 2 * capacity, head_bytes, 0)

        queries = _view(arena, queries, width, tokens, heads, *_tensor(queries).strides[1:3], 0)
        queries = _reshape(arena, _contiguous(arena, queries), width, rows, kv_heads)
        scores = _product(arena, keys, queries)
        _tensor(scores).data, _tensor(scores).buffer = scratch, memory
        # Threads share out the second dimension of a softmax.
        scores = _reshape(arena, scores, length, mask_rows, tokens * heads // mask_rows)
        scores = _softmax(arena, scores, mask, node.parameters[0], 0)
        result = _product(arena, values, _reshape(arena, scores, length, rows, kv_heads))
        result = _view(arena, result, width, heads, tokens, 4 * width * tokens, 4 * width, 0)

        graph.insert(place, result)
        # Its other sources stay, as llama.cpp fills its own mask whether or not it is used.
        node.op, node.sources[0] = operation("CONT"), result
    graph.finish()


def _written(graph: Graph) -> dict[int, int]:
    """The step's new rows, by the cache tensor that they go to."""
    writes = map(_tensor, graph.find("SET_ROWS").values())
    return {write.viewed: write.sources[0] for write in writes}
