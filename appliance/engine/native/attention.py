"""Finds the attention in a step's graph, and has it computed as two products of matrices."""

from ctypes import c_float, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from appliance.engine.native.graph import MOST_ADDED, Graph, Tensor, operation
from appliance.engine.native.library import function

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


class Size(NamedTuple):
    """A graph serves every step of one size."""

    tokens: int
    lanes: int
    seats: int
    columns: int


class Operands:
    """What a rewritten graph reads. It keeps their addresses, so each step refills them in place.

    Each lane has the same number of seats for the step's tokens, and some may stay empty.
    """

    def __init__(
        self,
        geometry: Geometry,
        keys: NDArray[np.float16],
        values: NDArray[np.float16],
        scores: NDArray[np.float32],
        size: Size,
    ) -> None:
        """`keys` is by layer, head, lane, column and component, and `values` has the last two swapped.

        `scores` is scratch space that starts a line of the processor's cache, so that no threads
        share one.
        """
        self.keys, self.values, self.scores, self.size = keys, values, scores, size
        self._heads = np.arange(geometry.heads)
        # Threads share out a softmax by the rows of its mask, so a lone seat has one for each head.
        rows = size.seats if size.seats > 1 else geometry.heads
        self.mask = np.empty((size.lanes, rows, size.columns), np.float32)
        self.key_places = np.empty(size.tokens, np.int32)
        self.value_places = np.empty(size.tokens, np.int32)
        self.seating = np.zeros(size.lanes * geometry.heads * size.seats, np.int32)
        """For each lane, head and seat, a row of the step's queries."""
        self.seats = np.empty((size.tokens, geometry.heads), np.int32)
        """The way back."""

    def place(self, tokens: list[tuple[int, int, int]]) -> None:
        """For each token, its lane, its seat there, and the column for its key and its value."""
        lanes, seats, columns = np.array(tokens).T
        span, width = self.keys.shape[-2:]
        self.key_places[:] = lanes * span + columns
        self.value_places[:] = lanes * (span * width) + columns
        heads = lanes[:, None] * len(self._heads) + self._heads
        self.seats[:] = heads * self.size.seats + seats[:, None]
        self.seating[self.seats.ravel()] = np.arange(self.seats.size)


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
    over = partial(graph.over, buffer=memory)
    all_keys, all_values = over(operands.keys), over(operands.values)
    key_places, value_places = over(operands.key_places), over(operands.value_places)
    seating, way_back = over(operands.seating), over(operands.seats)
    mask = _reshape(arena, over(operands.mask), columns, mask_rows, 1, lanes)
    scratch = operands.scores.ctypes.data
    layer_bytes, head_bytes, lane_bytes, key_bytes, _ = operands.keys.strides
    component_bytes = operands.values.strides[3]
    for layer, (place, address) in enumerate(nodes.items()):
        node, start = _tensor(address), layer * layer_bytes
        queries, old_keys, old_values = node.sources[:3]

        new = written[_tensor(old_keys).viewed]
        new = _view(
            arena, new, width, tokens, kv_heads, 1, _tensor(new).strides[1], 4 * width, 0, 0
        )
        places = lanes * lane_bytes // key_bytes
        keys = _view(arena, all_keys, width, places, kv_heads, 1, key_bytes, head_bytes, 0, start)
        keys = _set_rows(arena, keys, new, key_places)
        shape = (width, columns, kv_heads, lanes)
        keys = _view(arena, keys, *shape, key_bytes, head_bytes, lane_bytes, 0)

        new = written[_tensor(old_values).viewed]
        new = _view(
            arena, new, 1, tokens, width, kv_heads, _tensor(new).strides[1], 4, 4 * width, 0
        )
        values = _view(
            arena, all_values, 1, 1, width, kv_heads, 2, component_bytes, head_bytes, start
        )
        values = _set_rows(arena, values, new, value_places)
        # Its rows overlap, for which ggml makes no view.
        _tensor(values).shape[1] = ((lanes - 1) * lane_bytes + component_bytes) // 2
        shape = (columns, width, kv_heads, lanes)
        values = _view(arena, values, *shape, component_bytes, head_bytes, lane_bytes, 0)

        queries = _view(arena, queries, width, heads * tokens, 1, 1, 4 * width, 0, 0, 0)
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
