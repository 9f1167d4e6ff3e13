"""A llama.cpp context: one unified KV cache, and the steps that are computed in it."""

import ctypes
import time
from collections.abc import Sequence
from dataclasses import dataclass

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from appliance.engine.native import library, padding
from appliance.engine.native.cells import Cells, Run
from appliance.engine.native.cores import Cores
from appliance.engine.native.graph import Watcher
from appliance.engine.native.library import array_at, function
from appliance.engine.native.mirror import Mirror
from appliance.engine.native.model import Model
from appliance.protocol.errors import Problem

_KV_TYPES = {
    "f16": llama_cpp.GGML_TYPE_F16,
    "q8_0": llama_cpp.GGML_TYPE_Q8_0,
    "q4_0": llama_cpp.GGML_TYPE_Q4_0,
}
_ABORTED = 2
_PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
# ggml asks after every operation whether to abort. `strlen` answers from a flag of one byte,
# without the interpreter's lock that a callback in Python would take a thousand times a step.
_IS_SET = ctypes.cast(ctypes.CDLL(None).strlen, llama_cpp.ggml_abort_callback)
_NEVER = ctypes.cast(None, llama_cpp.ggml_abort_callback)  # type: ignore[arg-type]
_logits = function("llama_get_logits_ith", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32)
_embedding = function("llama_get_embeddings_seq", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32)


@dataclass(frozen=True)
class Shape:
    cells: int
    slots: int
    batch: int
    rows: int
    """The most tokens of a step whose logits are wanted."""
    threads: int
    kv_type: str = "f16"
    mirror: int = 0
    """The most bytes for a `Mirror`. Only for plain attention over text, on a CPU."""
    embeddings: bool = False
    on_gpu: bool = False
    divided: bool = False
    """Whether the GPU leaves layers or experts to the CPU."""


class Context:
    """Only `interrupt` may be called from another thread."""

    def __init__(self, model: Model, shape: Shape) -> None:
        """Raises `load_failed`."""
        with library.recorded_log() as self.log:
            pointer = llama_cpp.llama_init_from_model(model.pointer, _settings(model, shape))
        if not pointer:
            raise Problem(
                "load_failed",
                f"llama.cpp cannot set up a context of {shape.cells} tokens ({self.log[-1][:300]})."
                " Lower the model's context, or check its kv_type.",
            )
        self.pointer = pointer
        self.cells = shape.cells
        self.slots = shape.slots
        self.rows = shape.rows
        self.batch: int = llama_cpp.llama_n_ubatch(pointer)
        self.window = model.window
        self.rewinds = not model.recurrent
        self.on_gpu = shape.on_gpu
        self.seconds = 0.0
        """Of the last step. Filling the mirror is left out, as the next will not have to."""
        self._vocabulary_size = model.vocabulary.size
        self.width: int = llama_cpp.llama_model_n_embd_out(model.pointer)
        self._memory = llama_cpp.llama_get_memory(pointer)
        self._batch = llama_cpp.llama_batch_ext_init(pointer)
        self._position = ctypes.pointer(llama_cpp.llama_pos())
        self._interruption = ctypes.create_string_buffer(2)
        self._cores = Cores(pointer, shape.threads, shape.on_gpu, shape.divided)
        self._runs: list[Run] = []
        self._spare = shape.slots
        self._mirror: Mirror | None = None
        if shape.mirror:
            cells = Cells(shape.slots, shape.cells, self._excerpt)
            self._mirror = Mirror(cells, model.layers, shape.threads, shape.mirror)
            self._watcher = Watcher(pointer, self._spare, self._mirror.on_graph)

    @property
    def is_mirrored(self) -> bool:
        """Known after the first step."""
        return bool(self._mirror and self._mirror.suits_the_model)

    def close(self) -> None:
        llama_cpp.llama_batch_ext_free(self._batch)
        llama_cpp.llama_free(self.pointer)
        self._cores.close()
        if self._mirror:
            self._watcher.close()

    def add(self, slot: int, position: int, tokens: Sequence[int], outputs: int) -> int:
        """Put tokens in the next step, with output for the last few. Returns the last one's row."""
        self._runs.append(Run(slot, position, len(tokens)))
        row = -1
        for index, token in enumerate(tokens):
            row = llama_cpp.llama_batch_ext_add_token(self._batch, slot, token)
            if row < 0:
                raise RuntimeError(f"llama.cpp refused a token with status {row}")
            self._position[0] = position + index
            llama_cpp.llama_batch_ext_set_pos(self._batch, row, self._position)
            if index >= len(tokens) - outputs:
                llama_cpp.llama_batch_ext_set_output_logits(self._batch, row, True)
        return row

    def compute(self, interruptible: bool = False, in_turns: bool = False) -> bool:
        """Returns False if it was interrupted, in which case the step has left no trace.

        `in_turns` says that other sequences are about to get steps of their own.
        """
        # A recurrent state is updated in place, so half a step would ruin it.
        interruptible = interruptible and self.rewinds and not self.on_gpu
        if interruptible:
            self._abort_when(_IS_SET)
        if self._mirror:
            self._mirror.prepare(self._runs, allowed=not interruptible and not in_turns)
        began = time.perf_counter()
        with self._cores.step():
            status: int = llama_cpp.llama_process(
                self.pointer, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch
            )
            llama_cpp.llama_synchronize(self.pointer)
            if status not in (0, _ABORTED):
                raise RuntimeError(f"a step failed with status {status}")
        self.seconds = time.perf_counter() - began
        llama_cpp.llama_batch_ext_clear(self._batch)
        self._runs.clear()
        if self._mirror:
            self._mirror.check()
        if interruptible:
            self._abort_when(_NEVER)
        return status != _ABORTED

    def rest(self) -> None:
        """The threads that spin for the next step give up their cores until it comes."""
        self._cores.rest()

    def interrupt(self, wanted: bool = True) -> None:
        """Holds for every interruptible step until it is called off."""
        self._interruption[0] = b"\1" if wanted else b"\0"

    def logits(self, row: int) -> NDArray[np.float32]:
        """A view, good until the next step."""
        return array_at(_logits(self.pointer, row), self._vocabulary_size, np.float32)

    def embedding(self, slot: int) -> NDArray[np.float32]:
        return array_at(_embedding(self.pointer, slot), self.width, np.float32)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)

    def positions(self, slot: int) -> range:
        first = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        return range(max(first, 0), llama_cpp.llama_memory_seq_pos_max(self._memory, slot) + 1)

    def share(self, source: int, target: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        if self._mirror:
            self._mirror.cells.share(source, target)

    def trim(self, slot: int, position: int) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, slot, position or -1, -1))

    def size(self, slot: int, partial: bool = False) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self.pointer, slot, partial * _PARTIAL))

    def save(self, slot: int, partial: bool = False) -> memoryview:
        state = np.empty(self.size(slot, partial), np.uint8).data
        return state[: self._write(slot, state, partial)]

    def load(self, slot: int, state: memoryview, partial: bool = False) -> bool:
        if self._mirror:
            self._mirror.cells.renew(Run(slot, 0, self.cells))
        return bool(
            llama_cpp.llama_state_seq_set_data_ext(
                self.pointer, _bytes(state), len(state), slot, partial * _PARTIAL
            )
        )

    def _excerpt(self, run: Run, state: memoryview) -> int:
        end = run.start + run.length
        llama_cpp.llama_memory_seq_cp(self._memory, run.slot, self._spare, run.start, end)
        written = self._write(self._spare, state)
        self.trim(self._spare, 0)
        return written

    def _write(self, slot: int, state: memoryview, partial: bool = False) -> int:
        written: int = llama_cpp.llama_state_seq_get_data_ext(
            self.pointer, _bytes(state), len(state), slot, partial * _PARTIAL
        )
        return written

    def _abort_when(self, test: object) -> None:
        llama_cpp.llama_set_abort_callback(self.pointer, test, self._interruption)


def _settings(model: Model, shape: Shape) -> llama_cpp.llama_context_params:
    settings: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    settings.n_ctx = shape.cells
    # A step is never split, so an interrupted or rejected one can be taken back whole.
    settings.n_batch = settings.n_ubatch = shape.batch
    settings.n_outputs_max = shape.rows
    settings.n_seq_max = shape.slots + bool(shape.mirror)
    settings.n_threads = settings.n_threads_batch = shape.threads
    settings.kv_unified = True
    settings.swa_full = False
    settings.no_perf = True
    settings.type_k = settings.type_v = _KV_TYPES[shape.kv_type]
    settings.embeddings = shape.embeddings
    if shape.embeddings and model.described("pooling_type") in (None, "0"):
        settings.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_MEAN
    if shape.embeddings and not shape.on_gpu:
        settings.cb_eval = padding.on_node
    return settings


def _bytes(state: memoryview) -> "ctypes._Pointer[ctypes.c_uint8]":
    return ctypes.pointer(ctypes.c_uint8.from_buffer(state))
