"""Finds the attention in a step's graph, and has it computed as two products of matrices."""

from ctypes import c_float, c_int64, c_size_t, c_void_p
from functools import partial

import llama_cpp

from appliance.engine.native.graph import MOST_ADDED, Graph, Tensor, operation
from appliance.engine.native.library import function
from appliance.engine.native.operands import Geometry, Operands

_TENSORS_A_LAYER = 17
_LEAST_TILED_A_THREAD = 384
"""Scores in one product."""
_tensor = Tensor.from_address
_pointers = (c_void_p,) * 3
_view = function("ggml_view_4d", c_void_p, *_pointers[:2], *(c_int64,) * 4, *(c_size_t,) * 4)
_reshape = function("ggml_reshape_4d", c_void_p, *_pointers[:2], *(c_int64,) * 4)
_get_rows = function("ggml_get_rows", c_void_p, *_pointers)
_set_rows = function("ggml_set_rows", c_void_p, c_void_p, *_pointers)
_product = function("ggml_mul_mat", c_void_p, *_pointers)
_softmax = function("ggml_soft_max_ext_inplace", c_void_p, *_pointers, c_float, c_float)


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
        if queries.strides[1:3] != [4 * queries.shape[0] * queries.shape[2], 4 * queries.shape[0]]:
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


def rewrite(graph: Graph, geometry: Geometry, operands: Operands, threads: int) -> None:
    """Every size of step gets the same nodes: ggml takes graphs of equal count for equal.

    The query heads that share a key head become rows of one product, which then reads it once.
    """
    arena, nodes, written = graph.arena, graph.find("FLASH_ATTN_EXT"), _written(graph)
    heads, kv_heads, width = geometry.heads, geometry.kv_heads, geometry.width
    tokens, lanes, seats, columns = operands.size
    rows, mask_rows = seats * heads // kv_heads, operands.mask.shape[1]
    # Matrices of one row go to ggml's other kernel, whose threads do not meet for each of them.
    tiled = rows * columns > _LEAST_TILED_A_THREAD * threads
    matrices = (rows, kv_heads, lanes) if tiled else (1, rows * kv_heads, lanes)
    memory = _tensor(_tensor(_tensor(next(iter(nodes.values()))).sources[1]).viewed).buffer
    over, view = partial(graph.over, buffer=memory), partial(_view, arena)
    all_keys, all_values = over(operands.keys), over(operands.values)
    key_places, value_places = over(operands.key_places), over(operands.value_places)
    seating, way_back = over(operands.seating), over(operands.way_back)
    mask = _reshape(arena, over(operands.mask), columns, mask_rows, 1, lanes)
    scratch = operands.scores.ctypes.data
    layer_bytes, head_bytes, lane_bytes, key_bytes, _ = operands.keys.strides
    span = operands.keys.shape[3]
    for layer, (place, address) in enumerate(nodes.items()):
        node, start = _tensor(address), layer * layer_bytes
        queries, old_keys, old_values = node.sources[:3]

        new = written[_tensor(old_keys).viewed]
        new = view(new, width, tokens, kv_heads, 1, _tensor(new).strides[1], 4 * width, 0, 0)
        keys = view(all_keys, width, lanes * span, kv_heads, 1, key_bytes, head_bytes, 0, start)
        keys = _set_rows(arena, keys, new, key_places)
        keys = view(keys, width, columns, kv_heads, lanes, key_bytes, head_bytes, lane_bytes, 0)

        new = written[_tensor(old_values).viewed]
        new = view(new, 1, tokens, width, kv_heads, _tensor(new).strides[1], 4, 4 * width, 0)
        values = view(all_values, 1, 1, width, kv_heads, 2, 2 * span, head_bytes, start)
        values = _set_rows(arena, values, new, value_places)
        # The places of all lanes overlap the next dimension, and ggml makes no such view.
        _tensor(values).shape[1] = (lanes - 1) * width * span + span
        values = view(values, columns, width, kv_heads, lanes, 2 * span, head_bytes, lane_bytes, 0)

        queries = view(queries, width, heads * tokens, 1, 1, 4 * width, 0, 0, 0)
        queries = _reshape(arena, _get_rows(arena, queries, seating), width, *matrices)
        scores = _product(arena, keys, queries)
        _tensor(scores).data, _tensor(scores).buffer = scratch, memory
        scores = _reshape(arena, scores, columns, mask_rows, seats * heads // mask_rows, lanes)
        scores = _softmax(arena, scores, mask, node.parameters[0], 0)
        result = _product(arena, values, _reshape(arena, scores, columns, *matrices))
        result = _reshape(arena, result, width, lanes * heads * seats, 1, 1)

        graph.insert(place, result)
        # Its other sources stay, as llama.cpp fills its own mask whether or not it is used.
        node.op, node.sources[0], node.sources[1] = operation("GET_ROWS"), result, way_back
    graph.finish()


def _written(graph: Graph) -> dict[int, int]:
    """The step's new rows, by the cache tensor that they go to."""
    writes = map(_tensor, graph.find("SET_ROWS").values())
    return {write.viewed: write.sources[0] for write in writes}
