"""Real models on a live service with too little memory for all of them."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.backends.llama.files import listed, tiny_gguf
from tests.support import models
from tests.support.lmsp import API, open_stream, problem, respond
from tests.support.service import Service, events, wait_until

pytestmark = pytest.mark.slow

LIMIT = 720 * 10**6


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    config = f"""
        memory.limit = {LIMIT}
        models.short = {{ context = 1024, kv_type = "q8_0" }}
        models.pinned.pin = true
    """
    service = Service(tmp_path_factory.mktemp("loading"), config=config)
    for name in ("first", "second", "short", "pinned"):
        (service.models_dir / f"{name}.gguf").symlink_to(models.starter())
    (service.models_dir / "embedder.gguf").symlink_to(models.embedder())
    shutil.copy(tiny_gguf(service.folder), service.models_dir / "tiny.gguf")
    with service:
        yield service


@pytest.fixture
def admin(service):
    admin = service.device(admin=True)
    yield admin
    for model in loaded(admin):
        admin.post(f"{API}/models/{model}/unload").raise_for_status()


def loaded(client):
    return {name for name, model in listed(client).items() if model["state"] == "loaded"}


def answer(client, model, **fields):
    return respond(client, "What is the capital of France?", model, max_output_tokens=2, **fields)


def workers(service):
    return [
        process
        for process in psutil.process_iter(["ppid", "cmdline"])
        if process.info["ppid"] == service.process.pid
        and "appliance.engine" in (process.info["cmdline"] or ())
    ]


def test_a_chat_model_and_an_embedder_stay_loaded_together_within_the_limit(service, admin):
    foreseen = admin.get(f"{API}/models/first").json()["context_length"]
    answer(admin, "first")
    admin.post("/v1/embeddings", json={"model": "embedder", "input": "Hi"}).raise_for_status()
    assert loaded(admin) == {"first", "embedder"}
    assert listed(admin)["first"]["context_length"] == foreseen < 8192
    assert sum(worker.memory_info().rss for worker in workers(service)) < LIMIT


def test_a_busy_model_finishes_before_it_makes_room(service, admin):
    endless = {"max_output_tokens": 60, "logit_bias": {"2": -100}}
    with (
        open_stream(admin, "Tell a story.", "first", **endless) as reply,
        ThreadPoolExecutor() as pool,
    ):
        stream = events(reply)
        next(stream)
        problem(admin.delete(f"{API}/models/first"), 409, "model_busy")
        waiting = pool.submit(answer, admin, "second")
        assert list(stream)[-1][1]["response"]["usage"]["output_tokens"] == 60
        assert waiting.result()["status"] == "completed"
    assert loaded(admin) == {"second"}


def test_a_pinned_model_stays_and_the_refusal_gives_the_numbers(service, admin):
    answer(admin, "pinned", keep_alive=0)
    refusal = service.lmsp("load", "first", check=False).stderr
    assert all(part in refusal for part in ("first needs", "720 MB", "unload pinned"))
    assert loaded(admin) == {"pinned"}


def test_the_owners_context_is_the_one_that_binds(admin):
    assert admin.post(f"{API}/models/short/load").json()["context_length"] == 1024
    reply = admin.post(f"{API}/responses", json={"model": "short", "input": "word " * 1100})
    assert "1024" in problem(reply, 400, "context_length_exceeded")


def test_keep_alive_decides_when_the_worker_ends(service, admin):
    answer(admin, "tiny")
    assert listed(admin)["tiny"]["expires_at"]
    answer(admin, "tiny", keep_alive=-1)
    assert (listed(admin)["tiny"]["expires_at"], loaded(admin)) == (None, {"tiny"})
    answer(admin, "tiny", keep_alive=0.2)
    wait_until(lambda: not workers(service), "the idle worker to end")
    assert loaded(admin) == set()


def test_a_killed_worker_is_replaced(service, admin):
    answer(admin, "tiny")
    (worker,) = workers(service)
    os.kill(worker.pid, signal.SIGKILL)
    wait_until(lambda: not loaded(admin), "the crash to be noticed")
    assert answer(admin, "tiny")["status"] == "completed"
