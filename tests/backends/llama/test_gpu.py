"""Placement on an NVIDIA GPU of which another program holds most."""

import ctypes
import re
from contextlib import asynccontextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p

import pytest
from msgspec.structs import replace

from appliance.backends.llama.process import find_devices
from appliance.engine.layout import lay_out
from appliance.engine.messages import Load
from appliance.engine.native import library
from appliance.engine.native.context import Context
from appliance.engine.native.model import Model
from appliance.protocol.errors import Problem
from tests.backends.llama.workers import answer, job, running
from tests.race.random_models import write_random_model
from tests.support.service import Service

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

HEADROOM = 1024 * 2**20
# Long enough for full steps, for which the driver loads more kernels and takes more memory.
PROMPT = "Once upon a time there was a lighthouse keeper. " * 120


@pytest.fixture(scope="module")
def driver():
    if "CUDA" not in library.gpu_backends():
        pytest.skip("needs a CUDA build")
    cuda, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    assert not cuda.cuInit(0)
    assert not cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
    assert not cuda.cuCtxSetCurrent(context)
    yield cuda
    cuda.cuDevicePrimaryCtxRelease_v2(0)


@pytest.fixture(scope="module")
def dense(driver, tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("dense") / "dense.gguf", "135m")


@asynccontextmanager
async def leaving(driver, room):
    """Take the GPU's memory, but for this much as a new worker sees it."""
    (gpu,), block = (await find_devices("gpu")).gpus, c_uint64()
    assert not driver.cuMemAlloc_v2(byref(block), c_size_t(gpu.free - room))
    try:
        yield
    finally:
        driver.cuMemFree_v2(block)


async def run(model, folder, device):
    """The placement, and the log-probabilities of the likeliest first tokens."""
    async with running(model, folder, device=device, threads=None) as worker:
        request = job(PROMPT, 1, logprobs=20, disk_cache=False)
        (event,) = [event async for batch in worker.generate(request) for event in batch.events]
        assert (await answer(worker, PROMPT + "Go on.", 16))[1].output_tokens == 16
        return worker.placement, {top.token: top.logprob for top in event.logprobs[0].top_logprobs}


def assert_close(found, expected):
    """The CPU and the GPU round activations differently."""
    for token in list(expected)[:3]:
        assert found[token] == pytest.approx(expected[token], abs=0.5)


async def test_the_layers_that_fit_go_to_the_gpu_and_compute_the_same(driver, dense, tmp_path):
    _, expected = await run(dense, tmp_path, "cpu")
    whole, on_gpu = await run(dense, tmp_path, "gpu")
    room = whole.gpu_memory * 3 // 4
    async with leaving(driver, HEADROOM + room):
        part, divided = await run(dense, tmp_path, "gpu")
    assert 0 < part.gpu_layers < whole.gpu_layers == whole.layers
    assert part.gpu_memory <= room
    assert part.memory > whole.memory
    assert_close(on_gpu, expected)
    assert_close(divided, expected)


def test_a_divided_model_keeps_flash_attention_and_the_scratch_set_aside(driver, dense):
    load = Load([str(dense)], 8192, 2**32, device="gpu")
    (gpu,) = library.gpus().values()
    whole = lay_out(load)
    with pytest.MonkeyPatch.context() as patch:
        tight = replace(gpu, free=HEADROOM + whole.gpu_memory * 3 // 4)
        patch.setattr(library, "gpus", lambda: dict.fromkeys(whole.offload.layers, tight))
        part = lay_out(load)
    with Model(dense, offload=part.offload) as model:
        context = Context(model, part.shape)
        context.close()
    log = "\n".join(context.log)
    assert "Flash Attention enabled" in log
    (scratch,) = re.findall(r"CUDA0 compute buffer size = +([\d.]+) MiB", log)
    assert int(float(scratch) * 2**20) <= part.gpu_memory - part.offload.size


async def test_experts_leave_the_gpu_before_any_layer_does(driver, tmp_path):
    model = write_random_model(tmp_path / "experts.gguf", "experts")
    whole, expected = await run(model, tmp_path, "gpu")
    room = whole.gpu_memory // 2
    async with leaving(driver, HEADROOM + room):
        part, divided = await run(model, tmp_path, "gpu")
    assert part.gpu_layers == part.layers
    assert room * 3 // 4 < part.gpu_memory <= room
    assert_close(divided, expected)


async def test_a_full_gpu_is_refused_or_reported_unused(driver, dense, tmp_path):
    async with leaving(driver, HEADROOM // 2):
        with pytest.raises(Problem, match="Not one layer"):
            await run(dense, tmp_path, "gpu")
        placement, _ = await run(dense, tmp_path, "auto")
    assert (placement.device, placement.gpu_memory) == ("CPU", 0)


def test_a_service_that_wants_a_hidden_gpu_does_not_start(driver, tmp_path):
    service = Service(tmp_path, config='engine.device = "gpu"', env={"CUDA_VISIBLE_DEVICES": ""})
    assert "no CUDA-capable device" in service.refused_start()
