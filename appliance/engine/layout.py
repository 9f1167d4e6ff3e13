"""Chooses a model's context and its place, within the memory that it was granted."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from appliance.engine.hardware import default_threads, most_threads, why_no_gpu
from appliance.engine.messages import Gpu, Load
from appliance.engine.native import library
from appliance.engine.native.context import Context, Shape
from appliance.engine.native.mirror import SCRATCH_BYTES, SUITS_THE_PROCESSOR
from appliance.engine.native.model import Model, tensor_sizes
from appliance.engine.offload import DRIVER_MEMORY, Offload, Weights, fit, most_spare_memory
from appliance.engine.prompt.images import DECODING_MEMORY
from appliance.engine.scheduling.planner import MOST_ANSWER_TOKENS
from appliance.protocol.errors import Problem

_MIB = 2**20
_INTERPRETER = 80 * _MIB
# The vocabulary is held by llama.cpp, and again by the grammar library.
_VOCABULARY_ENTRY = 600
# For the driver's own pools, which grow after the load.
_GPU_HEADROOM = 1024 * _MIB
# llama.cpp tries flash attention on a step of one token a slot. From 32 tokens the GPU takes over
# the CPU's layers, which llama.cpp mistakes for a lack of support: it then goes without.
_DIVIDED_SLOTS = 16
_CONTEXT_STEP = 256


@dataclass(frozen=True)
class Layout:
    shape: Shape
    offload: Offload
    device: str
    memory: int
    """Bytes of main memory that it cannot do without."""
    gpu_memory: int
    cache: int
    extra: int = 0
    """Bytes of main memory beyond that, for the mirror and `parking`."""
    parking: int = 0


def lay_out(load: Load) -> Layout:
    """It measures on a model without weights, so nothing is allocated until it is known to fit."""
    gpus = {} if load.device == "cpu" else library.gpus()
    if load.device == "gpu" and not gpus:
        raise Problem("load_failed", why_no_gpu())
    files = [Path(name) for name in load.files]
    with Model(files, weightless=True, offload=Offload(dict.fromkeys(gpus, 999))) as model:
        tensors = tensor_sizes(files)
        cells = min(load.context, model.trained_context) if load.embeddings else load.context
        while (layout := _measure(load, model, tensors, cells)).memory > load.memory:
            if cells <= _CONTEXT_STEP:
                raise Problem(
                    "insufficient_memory",
                    f"The model needs {layout.memory // _MIB} MiB of memory with the smallest "
                    f"context, and {load.memory // _MIB} MiB can be had. Use a smaller model.",
                )
            cells = max(1, cells * 7 // 8 // _CONTEXT_STEP) * _CONTEXT_STEP
        layout = _with_caches(load, model, layout)
    if load.device == "gpu" and not layout.offload.layers:
        free = sum(gpu.free for gpu in library.gpus().values()) // _MIB
        raise Problem(
            "insufficient_memory",
            f"Not one layer of the model fits in the GPU's {free} MiB of free memory. Free some, "
            'lower the model\'s context, or set engine.device = "auto".',
        )
    return layout


def _with_caches(load: Load, model: Model, layout: Layout) -> Layout:
    """Of the memory that is left, up to a third goes to the mirror, and the rest to parking."""
    if load.embeddings:
        return layout
    shape, taken = layout.shape, 0
    left = min(most_spare_memory(layout.cache), load.memory - layout.memory)
    plain = load.kv_type == "f16" and not (load.projector or model.window or model.recurrent)
    if plain and SUITS_THE_PROCESSOR and not shape.on_gpu:
        # For the sampler that the mirror attaches, llama.cpp keeps three more arrays of logits.
        fixed = SCRATCH_BYTES + 3 * 4 * shape.rows * model.vocabulary.size
        if (mirror := min(layout.cache, left // 3 - fixed)) > 0:
            shape, taken = replace(shape, mirror=mirror), mirror + fixed
    return replace(layout, shape=shape, extra=left, parking=left - taken)


def _measure(load: Load, model: Model, tensors: dict[str, int], cells: int) -> Layout:
    gpus = {} if load.device == "cpu" else library.gpus()
    shape = _shape(load, model, cells, bool(gpus))
    cache, host_scratch, gpu_scratch = _needs(model, shape)
    # A projector's own scratch is about as large as its weights.
    projector = 2 * Path(load.projector).stat().st_size if load.projector else 0
    weights = Weights.of(tensors, model.layers)
    while True:
        gpu_extra = gpu_scratch + projector
        rooms = {handle: gpu.free - gpu_extra - _GPU_HEADROOM for handle, gpu in gpus.items()}
        offload = fit(weights, cache, rooms)
        all_layers = sum(offload.layers.values()) > model.layers
        if not offload.layers or (all_layers and not offload.experts_from):
            break
        shape = replace(shape, divided=True)
        if not all_layers:
            shape = replace(shape, slots=min(shape.slots, _DIVIDED_SLOTS))
        # To read a prompt, the GPU borrows the weights that stay behind, into its scratch space.
        with Model(list(map(Path, load.files)), weightless=True, offload=offload) as divided:
            _, host_scratch, wanted = _needs(divided, shape)
        if wanted <= gpu_scratch:
            break
        gpu_scratch = wanted
    logits = 0 if shape.embeddings else 4 * shape.rows
    overhead = _INTERPRETER + (_VOCABULARY_ENTRY + logits) * model.vocabulary.size
    overhead += DECODING_MEMORY if load.projector else 0
    overhead += DRIVER_MEMORY * any(not gpu.integrated for gpu in gpus.values())
    memory = overhead + sum(tensors.values()) + cache + host_scratch
    if not offload.layers:
        return Layout(replace(shape, on_gpu=False), Offload(), "CPU", memory + gpu_extra, 0, cache)
    used: list[Gpu] = [gpus[handle] for handle in offload.layers]
    gpu_memory = offload.size + gpu_extra * len(used)
    # The input's table stays behind, even where the output has a copy of it.
    staying = 0 if "output.weight" in tensors else tensors.get("token_embd.weight", 0)
    memory += staying - offload.size + (gpu_memory if used[0].integrated else 0)
    return Layout(shape, offload, ", ".join(gpu.name for gpu in used), memory, gpu_memory, cache)


def _needs(model: Model, shape: Shape) -> tuple[int, int, int]:
    """Bytes of KV cache, of scratch space in main memory, and of scratch space on each GPU."""
    context = Context(model, shape)
    log = "\n".join(context.log)
    context.close()
    # The C interface has no call for these sizes.
    cache = sum(map(_bytes, re.findall(r": size = +([\d.]+) MiB \( *\d+ cells", log)))
    scratch = dict(re.findall(r"(\S+) compute buffer size = +([\d.]+) MiB", log))
    on_host = [name for name in scratch if name == "CPU" or name.endswith("_Host")]
    host_scratch = sum(_bytes(scratch.pop(name)) for name in on_host)
    return cache, host_scratch, max(map(_bytes, scratch.values()), default=0)


def _shape(load: Load, model: Model, cells: int, on_gpu: bool) -> Shape:
    threads = min(load.threads or default_threads(), most_threads())
    if load.embeddings:  # Every token of a text sees every other, so a text is one step.
        return Shape(cells, 64, cells, cells, threads, embeddings=True, on_gpu=on_gpu)
    return Shape(
        cells,
        # Each slot has a window or a recurrent state of its own, used or not.
        slots=8 if model.window or model.recurrent else 32 if on_gpu else 16,
        batch=512 if on_gpu or load.projector else 256,
        rows=MOST_ANSWER_TOKENS if on_gpu else MOST_ANSWER_TOKENS // 2,
        threads=threads,
        kv_type=load.kv_type,
        on_gpu=on_gpu,
    )


def _bytes(mebibytes: str) -> int:
    return int(float(mebibytes) * _MIB)
