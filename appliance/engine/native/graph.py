"""Lets attention without flash kernels reach ggml's fast matrix kernel, on a CPU.

llama.cpp multiplies the keys by a permuted view of the queries, and ggml takes its tiled kernel
only for a contiguous operand. A copy of the queries costs next to nothing and halves what attention
costs in a step of several tokens. The C interface shows a graph, once built and before its memory
is laid out, only to a sampler, so this is one: on a sequence that never runs.
"""

import ctypes
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from itertools import count
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from appliance.engine.native.library import function

# More than any model has attention layers.
_MOST_ADDED = 512


class _Tensor(ctypes.Structure):
    """The start of `ggml_tensor`."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("shape", c_int64 * 4),
        ("strides", c_size_t * 4),
        ("op", c_int),
        ("op_parameters", c_int * 16),
        ("flags", c_int),
        ("left", c_void_p),
        ("right", c_void_p),
    )


_AnyLength = ctypes.c_char * 2**48
_Init = CFUNCTYPE(c_bool, c_void_p, c_void_p, c_uint32)
_Apply = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, ctypes.POINTER(c_void_p))


class _Sampler(ctypes.Structure):
    """`llama_sampler_i`."""

    _fields_ = (
        ("on_the_host", c_void_p * 6),
        ("backend_init", _Init),
        ("backend_accept", c_void_p),
        ("backend_apply", _Apply),
        ("rest", c_void_p * 3),
    )


_op_name = function("ggml_op_name", c_char_p, c_int)
_MUL_MAT = next(op for op in count() if _op_name(op) == b"MUL_MAT")
_PERMUTE = next(op for op in count() if _op_name(op) == b"PERMUTE")
_node_count = function("ggml_graph_n_nodes", c_int, c_void_p)
_nodes = function("ggml_graph_nodes", c_void_p, c_void_p)
_append = function("ggml_build_forward_expand", None, c_void_p, c_void_p)
_contiguous = function("ggml_cont", c_void_p, c_void_p, c_void_p)


def attach(context: llama_cpp.llama_context_p, unused_slot: int) -> Any:
    """Returns a sampler, to be freed after the context."""
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    interface = ctypes.cast(ctypes.byref(_SAMPLER), ctypes.POINTER(llama_cpp.llama_sampler_i))
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init(interface, None))
    llama_cpp.llama_set_sampler(context, unused_slot, chain)
    return chain


def _on_graph(sampler: int, arena: int, graph: int, outputs: Any) -> None:
    logits, outputs[0] = outputs[0], None  # It asks for nothing to be computed.
    if _node_count(graph):
        _copy_queries(arena, graph)
    else:  # A trial, from which llama.cpp learns how much room to leave in every graph.
        for _ in range(_MOST_ADDED):
            _contiguous(arena, logits)


def _copy_queries(arena: int, graph: int) -> None:
    nodes = _array(_nodes(graph), _node_count(graph), np.intp).copy()
    products = np.flatnonzero(_field(nodes, _Tensor.op, np.int32) == _MUL_MAT)
    if not len(products):
        return
    operands = _field(nodes[products], _Tensor.right, np.intp)
    places = products[_field(operands, _Tensor.op, np.int32) == _PERMUTE][:_MOST_ADDED]
    copies = []
    for address in nodes[places].tolist():
        product = _Tensor.from_address(address)
        product.right = _contiguous(arena, product.right)
        _append(graph, product.right)
        copies.append(product.right)
    # Nodes are computed in order, so each copy moves from the end to just before its product.
    _array(_nodes(graph), _node_count(graph), np.intp)[:] = np.insert(nodes, places, copies)


def _field(tensors: NDArray[Any], field: Any, kind: type[np.generic]) -> NDArray[Any]:
    """Of many tensors at once: a loop over a graph would cost a tenth of a small model's step."""
    first = int(tensors.min())
    indices = (tensors - first + field.offset) // field.size
    values: NDArray[Any] = _array(first, int(indices.max()) + 1, kind)[indices]
    return values


def _array(address: int, length: int, kind: type[np.generic]) -> NDArray[Any]:
    return np.frombuffer(memoryview(_AnyLength.from_address(address)), kind, length)


_SAMPLER = _Sampler(backend_init=_Init(lambda *_: True), backend_apply=_Apply(_on_graph))
