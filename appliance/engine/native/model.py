"""A GGUF model, loaded by llama.cpp."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import llama_cpp

from appliance.engine.native import library
from appliance.engine.native.library import function
from appliance.engine.native.vocabulary import Vocabulary
from appliance.engine.offload import EXPERT_TENSORS, Offload
from appliance.protocol.errors import Problem


class Model:
    def __init__(
        self,
        files: Path | Sequence[Path],
        *,
        vocab_only: bool = False,
        weightless: bool = False,
        offload: Offload | None = None,
    ) -> None:
        """`files` is one file, or every part of a split one. Raises `load_failed`.

        With `vocab_only`, only `metadata` and `vocabulary` mean anything. A `weightless` model and
        its contexts are laid out in full, and no memory is taken for them.
        """
        library.start()
        paths = [files] if isinstance(files, Path) else files
        settings = llama_cpp.llama_model_default_params()
        settings.vocab_only = vocab_only
        settings.no_alloc = weightless
        # Read, not mapped: the file may be rewritten, and a step must never wait for the disk.
        settings.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self._arrays = _place(settings, offload or Offload())
        names = (c_char_p * len(paths))(*map(bytes, paths))
        with library.recorded_log() as log:
            pointer = llama_cpp.llama_model_load_from_splits(names, len(paths), settings)
        if not pointer:
            cause = next((line for line in log if "error" in line), "it gave no reason")
            raise Problem(
                "load_failed",
                f"llama.cpp cannot load {paths[0].name} ({cause[:300]}). Fetch the file again, or "
                "choose another model.",
            )
        self.pointer = pointer
        vocabulary = llama_cpp.llama_model_get_vocab(pointer)
        assert vocabulary
        self.vocabulary = Vocabulary(vocabulary)
        self.trained_context: int = llama_cpp.llama_model_n_ctx_train(pointer)
        self.layers: int = llama_cpp.llama_model_n_layer(pointer)
        self.window: int = llama_cpp.llama_model_n_swa(pointer)
        """How far back the sliding-window layers look, or 0 if there are none."""
        self.recurrent: bool = llama_cpp.llama_model_is_recurrent(
            pointer
        ) or llama_cpp.llama_model_is_hybrid(pointer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        llama_cpp.llama_model_free(self.pointer)

    @cached_property
    def metadata(self) -> dict[str, str]:
        """The file's single values, as text. Arrays are left out."""
        key, value = (
            llama_cpp.llama_model_meta_key_by_index,
            llama_cpp.llama_model_meta_val_str_by_index,
        )
        return {
            self._text(key, index): self._text(value, index)
            for index in range(llama_cpp.llama_model_meta_count(self.pointer))
        }

    def described(self, key: str) -> str | None:
        """A value that the file keeps under its architecture's name."""
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}")

    def _text(self, read: Callable[..., int], index: int) -> str:
        buffer = ctypes.create_string_buffer(read(self.pointer, index, None, 0) + 1)
        read(self.pointer, index, buffer, len(buffer))
        return buffer.value.decode(errors="replace")


class _Override(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


def _place(settings: llama_cpp.llama_model_params, offload: Offload) -> list[Any]:
    """Returns the arrays that `settings` then points to, for the caller to keep alive."""
    devices = (c_void_p * (len(offload.layers) + 1))(*offload.layers)
    split = (ctypes.c_float * llama_cpp.llama_max_devices())(*offload.layers.values())
    overrides = (_Override * 2)()
    if offload.experts_from:
        layers = "|".join(map(str, range(offload.experts_from)))
        main_memory = function("ggml_backend_cpu_buffer_type", c_void_p)()
        overrides[0] = _Override(rf"blk\.({layers})\.{EXPERT_TENSORS}".encode(), main_memory)
    settings.devices = ctypes.addressof(devices)  # type: ignore[assignment]
    settings.tensor_buft_overrides = ctypes.addressof(overrides)  # type: ignore[assignment]
    settings.tensor_split = split
    settings.n_gpu_layers = sum(offload.layers.values())
    return [devices, split, overrides]


class _Reading(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


def tensor_sizes(files: Sequence[Path]) -> dict[str, int]:
    """In bytes, by name, for files that have loaded."""
    name = function("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
    size = function("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
    sizes = {}
    for path in files:
        header = function("gguf_init_from_file", c_void_p, c_char_p, _Reading)(
            bytes(path), _Reading(True, None)
        )
        for index in range(function("gguf_get_n_tensors", c_int64, c_void_p)(header)):
            sizes[name(header, index).decode(errors="replace")] = size(header, index)
        function("gguf_free", None, c_void_p)(header)
    return sizes
