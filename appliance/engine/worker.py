"""Loads a model and wires up what serves it."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from appliance.engine.embedder import Embedder
from appliance.engine.generator import Generator
from appliance.engine.identity import cache_format, weights_fingerprint
from appliance.engine.layout import Layout, lay_out
from appliance.engine.loop import Loop
from appliance.engine.messages import Embed, Failed, Generate, Load, Loaded
from appliance.engine.native import library
from appliance.engine.native.context import Context
from appliance.engine.native.model import Model
from appliance.engine.native.vision import Projector
from appliance.engine.output import Reader
from appliance.engine.pipe import Pipe
from appliance.engine.preparation import Preparer
from appliance.engine.prompt import Prompter
from appliance.engine.sampling import default_sampling
from appliance.engine.scheduling.costs import Costs
from appliance.engine.scheduling.planner import Planner
from appliance.protocol.errors import Problem


def serve(pipe: Pipe, load: Load, protections: list[str]) -> None:
    files = [Path(name) for name in (*load.files, load.projector) if name]
    loop: Loop[Any, Any]
    try:
        weights = weights_fingerprint(files)
        layout = lay_out(load)
        model = Model(files[: len(load.files)], offload=layout.offload)
        if load.embeddings:
            context = Context(model, layout.shape)
            embedder = Embedder(context, model.vocabulary, pipe.send)
            loop = Loop(pipe, Embed, embedder.prepare, embedder, context.interrupt)
        else:
            preparer = _preparer(load, layout, model, weights)
            # Done beside the first steps instead, it would slow them by more than it takes.
            with ThreadPoolExecutor(1) as meanwhile:
                meanwhile.submit(preparer.reader.prepare)
                context = Context(model, layout.shape)
            costs = Costs(_warm_up(context))
            # A GPU's first step of a new size is slow, which would make batches look like a loss.
            turns = not context.on_gpu
            planner = Planner(costs, context.batch, context.rows, context.rewinds, turns)
            parking = layout.parking + (0 if context.is_mirrored else layout.shape.mirror)
            generator = Generator(context, planner, parking, pipe.send, preparer.forget)
            loop = Loop(pipe, Generate, preparer.prepare, generator, context.interrupt)
    except OSError as error:
        detail = f"Cannot read {error.filename}: {error.strerror}. Check the file and its owner."
        pipe.send(Failed("load_failed", detail))
        return
    except Problem as problem:
        pipe.send(Failed.of(problem))
        return
    gc.collect()
    library.give_back_memory()
    gc.freeze()  # Or a collection would walk every imported module, between two tokens.
    pipe.send(
        Loaded(
            context=context.cells,
            device=layout.device,
            layers=model.layers,
            gpu_layers=max(0, sum(layout.offload.layers.values()) - 1),
            memory=layout.memory + layout.extra,
            gpu_memory=layout.gpu_memory,
            threads=layout.shape.threads,
            protections=protections,
            cache_format=cache_format(files, weights, layout.shape),
        )
    )
    loop.run()


def _preparer(load: Load, layout: Layout, model: Model, weights: bytes) -> Preparer:
    shape, projector = layout.shape, None
    if load.projector:
        projector = Projector(Path(load.projector), model.pointer, shape.threads, shape.on_gpu)
    template = load.template or model.metadata.get("tokenizer.chat_template")
    prompter = Prompter(model.vocabulary, template, projector)
    reader = Reader(model.vocabulary, template, prompter.native_tools)
    defaults = default_sampling(model.metadata)
    return Preparer(model.vocabulary, prompter, reader, defaults, shape.cells, weights)


def _warm_up(context: Context) -> float:
    """Returns the seconds that a step of one token takes once it has been run before."""
    for position in range(2):
        context.add(0, position, [0], outputs=1)
        context.compute()
    # Some architectures refuse to rewind without calling themselves recurrent.
    context.rewinds &= context.trim(0, 1)
    context.clear()
    return context.seconds
