"""The graph of ggml operations that llama.cpp builds for a step, and a chance to change it.

The C interface shows a graph, once built and before its memory is laid out, only to a sampler. So
`Watcher` is one, on a sequence that never runs.
"""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache
from itertools import count
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from appliance.engine.native.library import array_at, function

MOST_ADDED = 1000
"""Tensors, in one graph. llama.cpp grants a sampler no more."""


class Tensor(ctypes.Structure):
    """`ggml_tensor`. The innermost dimension comes first."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("shape", c_int64 * 4),
        ("strides", c_size_t * 4),
        ("op", c_int),
        ("parameters", ctypes.c_float * 16),
        ("flags", c_int),
        ("sources", c_void_p * 10),
        ("viewed", c_void_p),
        ("view_offset", c_size_t),
        ("data", c_void_p),
        ("name", ctypes.c_char * 64),
    )


_Init = CFUNCTYPE(c_bool, c_void_p, c_void_p, c_uint32)
_Apply = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, ctypes.POINTER(c_void_p))
_TYPES = {"f": llama_cpp.GGML_TYPE_F32, "e": llama_cpp.GGML_TYPE_F16, "i": llama_cpp.GGML_TYPE_I32}

_node_count = function("ggml_graph_n_nodes", c_int, c_void_p)
_nodes = function("ggml_graph_nodes", c_void_p, c_void_p)
append_node = function("ggml_build_forward_expand", None, c_void_p, c_void_p)
new_tensor = function("ggml_new_tensor_1d", c_void_p, c_void_p, c_int, c_int64)


@cache
def operation(name: str) -> int:
    name_of = function("ggml_op_name", c_char_p, c_int)
    return next(op for op in count() if name_of(op) == name.encode())


class Graph:
    """Tensors are their addresses. New ones are made in `arena`."""

    def __init__(self, arena: int, pointer: int) -> None:
        self.arena = arena
        self._pointer = pointer
        self._built = self._order().copy()
        self._places: list[int] = []

    def find(self, name: str) -> dict[int, int]:
        """The nodes of one operation, by their places in llama.cpp's order."""
        # Read all at once: a loop over a graph would cost a tenth of a small model's step.
        first = int(self._built.min())
        indices = (self._built - first + Tensor.op.offset) // Tensor.op.size
        ops = array_at(first, int(indices.max()) + 1, np.int32)[indices]
        places = np.flatnonzero(ops == operation(name))
        return dict(zip(places.tolist(), self._built[places].tolist(), strict=True))

    def over(self, array: NDArray[Any], buffer: int) -> int:
        """A flat tensor in the array's memory. Any `buffer` of the CPU's marks it as the CPU's."""
        address: int = new_tensor(self.arena, _TYPES[array.dtype.char], array.size)
        tensor = Tensor.from_address(address)
        tensor.data, tensor.buffer = array.ctypes.data, buffer
        return address

    def insert(self, place: int, *tensors: int) -> None:
        """Compute these, and the new ones that they need, before the node that had this place."""
        for tensor in tensors:
            append_node(self._pointer, tensor)
        self._places += [place] * (
            _node_count(self._pointer) - len(self._built) - len(self._places)
        )

    def finish(self) -> None:
        order = self._order()
        order[:] = np.insert(self._built, self._places, order[len(self._built) :])

    def _order(self) -> NDArray[np.intp]:
        return array_at(_nodes(self._pointer), _node_count(self._pointer), np.intp)


class _Sampler(ctypes.Structure):
    """`llama_sampler_i`."""

    _fields_ = (
        ("on_the_host", c_void_p * 6),
        ("backend_init", _Init),
        ("backend_accept", c_void_p),
        ("backend_apply", _Apply),
        ("rest", c_void_p * 3),
    )


class Watcher:
    """Calls `on_graph` whenever llama.cpp builds one. Close it after the context."""

    def __init__(
        self, context: llama_cpp.llama_context_p, slot: int, on_graph: Callable[[Graph], None]
    ) -> None:
        self._on_graph = on_graph
        self._sampler = _Sampler(
            backend_init=_Init(lambda *_: 1), backend_apply=_Apply(self._apply)
        )
        interface = ctypes.cast(
            ctypes.byref(self._sampler), ctypes.POINTER(llama_cpp.llama_sampler_i)
        )
        settings = llama_cpp.llama_sampler_chain_default_params()
        self._chain = llama_cpp.llama_sampler_chain_init(settings)
        llama_cpp.llama_sampler_chain_add(
            self._chain, llama_cpp.llama_sampler_init(interface, None)
        )
        llama_cpp.llama_set_sampler(context, slot, self._chain)

    def close(self) -> None:
        llama_cpp.llama_sampler_free(self._chain)

    def _apply(self, sampler: int, arena: int, pointer: int, outputs: Any) -> None:
        outputs[0] = None  # It asks for nothing to be computed.
        if _node_count(pointer):
            self._on_graph(Graph(arena, pointer))
        else:  # A trial, from which llama.cpp learns how much room to leave in every graph.
            for _ in range(MOST_ADDED):
                new_tensor(arena, llama_cpp.GGML_TYPE_F32, 1)
