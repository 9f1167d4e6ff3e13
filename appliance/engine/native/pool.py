"""The threads that help the caller's to compute a graph."""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from typing import Any

import llama_cpp

from appliance.engine.native.graph import append_node, new_tensor
from appliance.engine.native.library import function

# After a graph, a helper spins 131,072 times for each of these, which bridges the gap to the next.
_POLLING = 1
_CPU = 0
_ARENA_BYTES = 2**17
_Operation = CFUNCTYPE(None, c_void_p, c_void_p, c_int, c_int, c_void_p)


class _Settings(ctypes.Structure):
    """`ggml_threadpool_params`."""

    _fields_ = (
        ("processors", c_bool * 512),
        ("threads", c_int),
        ("priority", c_int),
        ("polling", c_uint32),
        ("strict", c_bool),
        ("paused", c_bool),
    )


class _Arena(ctypes.Structure):
    """`ggml_init_params`."""

    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class Pool:
    """In a build with OpenMP it stands for OpenMP's threads, and `rest` does nothing."""

    def __init__(
        self, context: llama_cpp.llama_context_p, threads: int, spins: bool = True
    ) -> None:
        """For the context's next steps. Unless it `spins`, it sleeps between two graphs."""
        self.threads = threads
        settings = _Settings(threads=threads, polling=_POLLING if spins else 0)
        self._pointer = _of_the_cpu("ggml_threadpool_new", c_void_p, c_void_p)(
            ctypes.byref(settings)
        )
        self._backend = function("ggml_backend_init_by_type", c_void_p, c_int, c_char_p)(_CPU, None)
        self._lend = _of_the_cpu("ggml_backend_cpu_set_threadpool", None, c_void_p, c_void_p)
        _of_the_cpu("ggml_backend_set_n_threads", None, c_void_p, c_int)(self._backend, threads)
        attach = function("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)
        attach(context, self._pointer, self._pointer)
        llama_cpp.llama_set_n_threads(context, threads, threads)

    def close(self) -> None:
        function("ggml_backend_free", None, c_void_p)(self._backend)
        _of_the_cpu("ggml_threadpool_free", None, c_void_p)(self._pointer)

    def rest(self) -> None:
        """Sleep until the next graph. A backend tells that to a pool that is taken from it."""
        self._lend(self._backend, self._pointer)
        self._lend(self._backend, None)

    def on_each(self, task: Callable[[int], None]) -> None:
        """Have each thread call `task` with its number. The caller's is 0."""
        operation = _Operation(lambda target, source, number, threads, data: task(number))
        arena = function("ggml_init", c_void_p, _Arena)(_Arena(_ARENA_BYTES))
        source = new_tensor(arena, llama_cpp.GGML_TYPE_F32, 1)
        apply = function("ggml_map_custom1", c_void_p, *(c_void_p,) * 3, c_int, c_void_p)
        node = apply(arena, source, operation, self.threads, None)
        graph = function("ggml_new_graph", c_void_p, c_void_p)(arena)
        append_node(graph, node)
        self._lend(self._backend, self._pointer)
        function("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)(self._backend, graph)
        function("ggml_free", None, c_void_p)(arena)


def _of_the_cpu(name: str, result: Any, *arguments: Any) -> Any:
    """A function of the CPU's backend, which may be a module that only ggml has opened."""
    backend = function("ggml_backend_reg_by_name", c_void_p, c_char_p)(b"CPU")
    find = function("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    return CFUNCTYPE(result, *arguments)(find(backend, name.encode()))
