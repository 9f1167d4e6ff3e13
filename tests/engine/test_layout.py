"""The way to a GPU, with llama.cpp's CPU device standing in for one."""

import os
from ctypes import c_int, c_void_p

import numpy as np
import pytest

from appliance.engine.layout import lay_out
from appliance.engine.messages import Gpu, Load
from appliance.engine.native import library
from appliance.engine.native.context import Context
from appliance.engine.native.mirror import SUITS_THE_PROCESSOR
from appliance.engine.native.model import Model
from appliance.engine.offload import DRIVER_MEMORY
from appliance.protocol.errors import Problem
from tests.support.tiny_models import LAYERS, write_tiny_model

HEADROOM = 1024 * 2**20


@pytest.fixture
def lay_out_with(tmp_path, monkeypatch):
    library.start()
    handle = library.function("ggml_backend_dev_by_type", c_void_p, c_int)(0)
    path = write_tiny_model(tmp_path / "moe.gguf", "qwen3moe")

    def lay_out_with(free, device="gpu"):
        monkeypatch.setattr(library, "gpus", lambda: {handle: Gpu("Card", free, free, False)})
        return path, lay_out(Load([str(path)], 256, 2**30, device=device, threads=1))

    return lay_out_with


def first_logits(path, layout):
    with Model(path, offload=layout.offload) as model:
        context = Context(model, layout.shape)
        row = context.add(0, 0, [300, 301], outputs=1)
        context.compute()
        logits = context.logits(row).copy()
        context.close()
    return logits


def test_a_model_loads_with_its_experts_left_behind_and_computes_the_same(lay_out_with):
    path, whole = lay_out_with(2**33)
    _, tight = lay_out_with(HEADROOM + whole.gpu_memory - 1000)
    _, none = lay_out_with(2**33, "cpu")
    assert (whole.device, none.device) == ("Card", "CPU")
    assert (whole.shape.mirror, bool(none.shape.mirror)) == (0, SUITS_THE_PROCESSOR)
    assert (whole.offload.experts_from, tight.offload.experts_from) == (0, 1)
    assert (whole.shape.divided, tight.shape.divided) == (False, True)
    assert sum(tight.offload.layers.values()) == LAYERS + 1
    assert whole.gpu_memory - tight.gpu_memory == tight.memory - whole.memory > 0
    assert np.abs(first_logits(path, tight) - first_logits(path, none)).max() < 0.02


def test_a_full_gpu_is_refused_if_it_was_asked_for_and_else_reported_unused(lay_out_with):
    with pytest.raises(Problem, match="Not one layer"):
        lay_out_with(HEADROOM)
    _, unused = lay_out_with(HEADROOM, "auto")
    assert unused.device == "CPU"
    assert unused.memory > DRIVER_MEMORY > lay_out_with(HEADROOM, "cpu")[1].memory


@pytest.mark.parametrize(
    ("kind", "options", "mirrored"),
    [
        ("llama", {}, SUITS_THE_PROCESSOR),
        ("llama", {"kv_type": "q8_0"}, False),
        ("llama", {"memory": 150 * 2**20}, False),
        ("gemma3", {}, False),
        ("lfm2", {}, False),
    ],
)
def test_the_mirror_is_for_plain_attention_and_within_the_grant(tmp_path, kind, options, mirrored):
    path = write_tiny_model(tmp_path / "model.gguf", kind)
    load = Load([str(path)], 256, **{"memory": 2**29, "device": "cpu"} | options)
    layout = lay_out(load)
    assert layout.shape.mirror == (layout.cache if mirrored else 0)
    assert layout.memory + layout.extra == load.memory
    assert layout.parking + layout.shape.mirror <= layout.extra


def test_a_step_gets_no_more_threads_than_there_are_processors(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2}, raising=False)
    files = [str(write_tiny_model(tmp_path / "tiny.gguf", "llama"))]
    for asked, given in ((2, 2), (64, 3)):
        assert lay_out(Load(files, 256, 2**30, device="cpu", threads=asked)).shape.threads == given
