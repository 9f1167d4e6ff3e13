"""llama.cpp as a whole: starting it, its log, and the GPUs that it finds."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import llama_cpp as bindings
from numpy.typing import NDArray

from appliance.engine.messages import Gpu

_DISCRETE, _INTEGRATED = 1, 2
_FOLDER = Path(bindings._base_path)
_AnyLength = ctypes.c_char * 2**48
_listeners: list[list[str]] = []


def function(name: str, result: Any, *arguments: Any) -> Any:
    """One that the bindings lack. libllama's handle also resolves the ggml libraries' names."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, bindings._lib))


def array_at(address: int, length: int, kind: type[np.generic]) -> NDArray[Any]:
    """A view of llama.cpp's memory."""
    return np.frombuffer(memoryview(_AnyLength.from_address(address)), kind, length)


def has(name: str) -> bool:
    return hasattr(bindings._lib, name)


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(level: int, text: bytes, user_data: c_void_p) -> None:
    for lines in _listeners:
        lines.append(text.decode(errors="replace").strip())


@contextmanager
def recorded_log() -> Iterator[list[str]]:
    """llama.cpp says why it failed only in its log, which is dropped at all other times."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


@cache
def start() -> list[str]:
    """Returns what the backends logged, which is where a linked GPU backend names its fault."""
    llama_cpp.llama_log_set(_on_log, c_void_p())
    with recorded_log() as log:
        # Left to itself, a build with loadable backends would search the working folder.
        function("ggml_backend_load_all_from_path", None, c_char_p)(bytes(_FOLDER))
        llama_cpp.llama_backend_init()
    return log


@cache
def start_gpus() -> list[str]:
    """The same, with the modules in `gpu`. They lie apart because CUDA's takes 200 MB to load."""
    started = start()
    with recorded_log() as log:
        for module in _FOLDER.glob("gpu/libggml-*.so"):
            function("ggml_backend_load", c_void_p, c_char_p)(bytes(module))
    return started + log


def give_back_memory() -> None:
    """What loading has freed in the middle of glibc's heap would stay with the process."""
    if has("malloc_trim"):
        function("malloc_trim", c_int, c_size_t)(0)


def build() -> str:
    """Tells apart the builds whose saved states may differ."""
    return f"{llama_cpp.__version__} {llama_cpp.llama_print_system_info().decode()}"


def gpu_backends() -> list[str]:
    """Those that this build has, whether or not their drivers load."""
    names = ("CUDA", "Vulkan", "HIP", "SYCL", "Metal")
    return [name for name in names if any(_FOLDER.rglob(f"libggml-{name.lower()}.*"))]


def gpus() -> dict[int, Gpu]:
    """By their handles. Integrated ones count only where there is no other."""
    start_gpus()
    count = function("ggml_backend_dev_count", c_size_t)()
    handles = [function("ggml_backend_dev_get", c_void_p, c_size_t)(i) for i in range(count)]
    kind = function("ggml_backend_dev_type", c_int, c_void_p)
    discrete = [handle for handle in handles if kind(handle) == _DISCRETE]
    integrated = [handle for handle in handles if kind(handle) == _INTEGRATED]
    return {handle: _describe(handle, not discrete) for handle in discrete or integrated}


def _describe(handle: int, integrated: bool) -> Gpu:
    free, total, size = c_size_t(), c_size_t(), POINTER(c_size_t)
    function("ggml_backend_dev_memory", None, c_void_p, size, size)(
        handle, byref(free), byref(total)
    )
    name = function("ggml_backend_dev_description", c_char_p, c_void_p)(handle)
    return Gpu(name.decode(errors="replace"), free.value, total.value, integrated)
