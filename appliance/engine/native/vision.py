"""A model's projector, which turns pixels into cells of the KV cache through llama.cpp's mtmd."""

import ctypes
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import llama_cpp
from llama_cpp import mtmd_cpp

from appliance.protocol.errors import Problem


@dataclass(frozen=True)
class Tile:
    """A part of an image that is encoded at once. Many models take an image as a single tile."""

    cells: int
    positions: int
    """How far it advances a sequence: less than `cells` where positions have two dimensions."""


ContextPointer: TypeAlias = llama_cpp.llama_context_p


class Layout:
    """One image as a prompt holds it: tiles, and the tokens that the model wants around them."""

    def __init__(self, chunks: mtmd_cpp.mtmd_input_chunks_p) -> None:
        weakref.finalize(self, mtmd_cpp.mtmd_input_chunks_free, chunks)
        count = mtmd_cpp.mtmd_input_chunks_size(chunks)
        found = (mtmd_cpp.mtmd_input_chunks_get(chunks, index) for index in range(count))
        self.chunks = [chunk for chunk in found if chunk]
        self.parts = [_describe(chunk) for chunk in self.chunks]


class Projector:
    def __init__(self, path: Path, model: llama_cpp.llama_model_p, threads: int, gpu: bool) -> None:
        """Close it before the model is freed."""
        mtmd_cpp.mtmd_helper_log_set(_discard_log, None)
        settings = mtmd_cpp.mtmd_context_params_default()
        settings.use_gpu = gpu
        settings.n_threads = threads
        settings.print_timings = False
        # Warming up reserves the encoder's memory, which a GPU must not lose to the layers.
        settings.warmup = gpu
        pointer = mtmd_cpp.mtmd_init_from_file(bytes(path), model, settings)
        if not pointer:
            raise Problem(
                "load_failed",
                f"The projector {path.name} is damaged, belongs to another model or does not fit "
                "in memory. Replace it, or remove it to use the model for text alone.",
            )
        self._pointer = pointer
        self.sees_images: bool = mtmd_cpp.mtmd_support_vision(pointer)

    def close(self) -> None:
        mtmd_cpp.mtmd_free(self._pointer)

    def lay_out(self, size: tuple[int, int], rgb: bytes | None = None) -> Layout:
        """Thread-safe. Without pixels it costs nothing, and the tiles can only be counted."""
        pixels = ctypes.cast(ctypes.c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd_cpp.mtmd_bitmap_init(*size, pixels)
        chunks = mtmd_cpp.mtmd_input_chunks_init()
        assert bitmap
        assert chunks
        marker = mtmd_cpp.mtmd_default_marker()
        text = mtmd_cpp.mtmd_input_text(
            text=marker, text_len=len(marker), add_special=False, parse_special=True
        )
        bitmaps = (ctypes.c_void_p * 1)(bitmap)
        failed = mtmd_cpp.mtmd_tokenize(self._pointer, chunks, ctypes.pointer(text), bitmaps, 1)
        mtmd_cpp.mtmd_bitmap_free(bitmap)
        layout = Layout(chunks)
        if failed:
            raise Problem(
                "invalid_image",
                f"This model cannot take an image of {size[0]} by {size[1]} pixels. Resize it.",
                param="input",
            )
        return layout

    def evaluate(
        self,
        layout: Layout,
        part: int,
        context: llama_cpp.llama_context_p,
        sequence: int,
        position: int,
    ) -> None:
        """Encode one tile and append its cells to a sequence, on the thread that owns `context`."""
        # A model whose image cells attend to each other aborts on more than one micro-batch.
        batch = llama_cpp.llama_n_ubatch(context)
        reached = ctypes.pointer(llama_cpp.llama_pos())
        if mtmd_cpp.mtmd_helper_eval_chunk_single(
            self._pointer, context, layout.chunks[part], position, sequence, batch, False, reached
        ):
            raise Problem(
                "insufficient_memory",
                "The model ran out of memory while reading an image. Send a smaller one.",
            )


def _describe(chunk: mtmd_cpp.mtmd_input_chunk_p) -> Tile | list[int]:
    if mtmd_cpp.mtmd_input_chunk_get_type(chunk) != mtmd_cpp.MTMD_INPUT_CHUNK_TYPE_TEXT:
        return Tile(
            cells=mtmd_cpp.mtmd_input_chunk_get_n_tokens(chunk),
            positions=mtmd_cpp.mtmd_input_chunk_get_n_pos(chunk),
        )
    count = ctypes.c_size_t()
    tokens = mtmd_cpp.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
    return list(tokens[: count.value]) if tokens else []


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _discard_log(level: int, text: bytes, user_data: ctypes.c_void_p) -> None:
    """mtmd would write to standard error, several lines an image."""
