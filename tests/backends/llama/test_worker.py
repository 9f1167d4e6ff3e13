"""A real worker process in its sandbox, on a tiny model."""

import asyncio
import os
import shutil
import signal
from contextlib import aclosing

import psutil
import pytest

from appliance.backends.llama.process import find_devices
from appliance.protocol.errors import Problem
from tests.backends.llama.workers import answer, cache_files, disk_cache, job, running, text_of
from tests.support.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow

LONG = "All work and no play. " * 60


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


async def refusal(work):
    with pytest.raises(Problem) as caught:
        await work
    return caught.value


async def test_many_jobs_at_once_get_the_answers_that_they_get_alone(model, tmp_path):
    async with running(model, tmp_path, context=512) as worker:
        prompts = [f"{number} " * (5 + 3 * number) for number in range(24)]
        together = await asyncio.gather(*(answer(worker, prompt, 4) for prompt in prompts))
        alone = [await answer(worker, prompt, 4, owner="laptop") for prompt in prompts]
        assert [text for text, _ in together] == [text for text, _ in alone]
        assert (await refusal(answer(worker, LONG))).code == "context_length_exceeded"


async def test_a_client_that_leaves_frees_its_place(model, tmp_path):
    async with running(model, tmp_path, context=2**17) as worker:
        for _ in range(20):
            async with aclosing(worker.generate(job("endless", None, temperature=1))) as batches:
                while not (await anext(batches)).events:
                    pass
        assert (await answer(worker, "Hello"))[1].output_tokens == 8


async def test_a_crash_fails_only_that_workers_jobs_and_they_resume_on_the_next(model, tmp_path):
    endless = {"prompt": "Hello", "tokens": None, "logit_bias": {"300": 100.0}}
    async with running(model, tmp_path) as other:
        async with running(model, tmp_path, context=2**17) as worker:
            seen = []

            async def follow():
                async for batch in worker.generate(job(**endless)):
                    seen.append(batch)
                    if batch.events and sum(bool(each.events) for each in seen) == 1:
                        os.kill(worker.pid, signal.SIGSEGV)

            assert (await refusal(follow())).code == "backend_crashed"
            assert worker.ended.is_set()
            assert (await refusal(answer(worker, "Hello"))).code == "backend_crashed"
        before = len(text_of(seen))
        endless |= {"tokens": before + 5, "resume": [batch.record for batch in seen]}
        text, usage = await answer(other, **endless)
        assert (len(text), usage.output_tokens) == (5, before + 5)
    async with running(write_tiny_model(tmp_path / "tuned.gguf", seed=1), tmp_path) as changed:
        assert (await refusal(answer(changed, **endless))).code == "model_changed"


async def test_a_stuck_worker_is_killed_though_its_load_took_longer(model, tmp_path):
    async with running(model, tmp_path, step_seconds=0.25) as worker:
        os.kill(worker.pid, signal.SIGSTOP)
        assert "engine.step_seconds" in (await refusal(answer(worker, "Hello"))).detail
        assert not psutil.pid_exists(worker.pid)


async def test_conversations_outlive_a_restart_unless_private_forgotten_or_damaged(model, tmp_path):
    async with running(model, tmp_path) as worker:
        expected, _ = await answer(worker, LONG)
        await answer(worker, LONG, owner="private", disk_cache=False)
        await answer(worker, LONG, owner="revoked")
        await worker.forget("revoked")
        assert not cache_files(tmp_path)
    (first,) = cache_files(tmp_path)

    async with running(model, tmp_path) as worker:
        text, usage = await answer(worker, LONG)
        assert (text, usage.cached_tokens) == (expected, usage.input_tokens)
        for owner in ("private", "revoked"):
            assert (await answer(worker, LONG, owner=owner, disk_cache=False))[1].cached_tokens == 0
        turns = zip(("user", "assistant", "user"), (LONG, text, "And then?"), strict=True)
        await answer(worker, [{"role": role, "content": content} for role, content in turns])
    (second,) = cache_files(tmp_path)
    assert second != first

    sealed = second.read_bytes()
    second.write_bytes(sealed[:-1] + bytes([sealed[-1] ^ 1]))
    async with running(model, tmp_path) as worker:
        text, usage = await answer(worker, LONG)
        assert (text, usage.cached_tokens) == (expected, 0)
    disk_cache(tmp_path).forget("phone")
    assert not cache_files(tmp_path)


@pytest.mark.parametrize("change", ["nothing", "file", "kv_type"])
async def test_a_conversation_comes_back_only_to_the_same_file_and_cache(model, tmp_path, change):
    copy = shutil.copy(model, tmp_path / "copy.gguf")
    async with running(copy, tmp_path) as worker:
        await answer(worker, LONG)
    if change == "file":
        copy.write_bytes(model.read_bytes())
    async with running(copy, tmp_path, kv_type="q8_0" if change == "kv_type" else "f16") as worker:
        assert bool((await answer(worker, LONG))[1].cached_tokens) == (change == "nothing")


async def test_the_context_shrinks_to_the_memory_granted(model, tmp_path):
    grant = 200 * 2**20
    async with running(model, tmp_path, context=2**18, memory=grant, device="cpu") as worker:
        assert 2**14 < worker.context < 2**18
        assert psutil.Process(worker.pid).memory_info().rss < worker.placement.memory <= grant
    problem = await refusal(running(model, tmp_path, memory=2**20).__aenter__())
    assert problem.code == "insufficient_memory"


async def test_a_damaged_file_is_refused_with_its_name(model, tmp_path):
    (tmp_path / "half.gguf").write_bytes(model.read_bytes()[:100_000])
    problem = await refusal(running(tmp_path / "half.gguf", tmp_path).__aenter__())
    assert problem.code == "load_failed"
    assert "half.gguf" in problem.detail


async def test_a_worker_gets_no_secret_and_never_falls_back_from_the_gpu(
    model, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "")
    devices = await find_devices("gpu")
    problem = await refusal(running(model, tmp_path, device="gpu").__aenter__())
    assert (devices.gpus, problem.detail) == ([], devices.fault)
    assert 'engine.device = "cpu"' in problem.detail
    async with running(model, tmp_path, kv_type="q8_0") as worker:
        assert (worker.placement.device, worker.placement.gpu_layers) == ("CPU", 0)
        assert "HF_TOKEN" not in psutil.Process(worker.pid).environ()
        assert (await answer(worker, "Hello"))[1].output_tokens == 8


async def test_conversations_saved_at_a_stop_keep_the_order_of_their_use(model, tmp_path):
    async with running(model, tmp_path) as worker:
        for owner in ("early", "late"):
            await answer(worker, LONG, 40, owner=owner)
    *_, newest = sorted(cache_files(tmp_path), key=lambda path: path.stat().st_mtime_ns)
    disk_cache(tmp_path).forget("early")
    assert cache_files(tmp_path) == [newest]
