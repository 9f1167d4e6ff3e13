"""What a newcomer does, and what goes wrong for one, against the real model."""

import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import models
from tests.support.lmsp import API, open_stream, problem, respond
from tests.support.sdks import openai_client
from tests.support.service import Service, events, text_in, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"logit_bias": dict.fromkeys("012", -100)}


def test_the_request_in_the_log_works_as_pasted(tmp_path):
    with Service(tmp_path, models=[models.embedder(), models.starter()]) as service:
        service.pairing_code()
        wait_until(lambda: len(service.owner().get(f"{API}/models").json()["data"]) == 2)
        commands = re.search(r"paste:\n\n(.+?)\n\n", service.log, re.DOTALL)[1]
        pasted = subprocess.run(["sh", "-c", commands], capture_output=True, text=True, check=True)
        assert len(json.loads(pasted.stdout)["choices"][0]["message"]["content"]) > 20
        listening = psutil.Process(service.process.pid).net_connections()
        assert {c.laddr.ip for c in listening if c.status == "LISTEN"} <= {"127.0.0.1", "::1"}


def test_the_model_answers_alike_through_the_sdk_and_lmsp(live):
    token, question = live.token(), "What is the capital of France?"
    with open_stream(
        live.http(token), question, "chat", temperature=0, seed=1, max_output_tokens=7
    ) as reply:
        native = text_in(events(reply))
    chunks = openai_client(live, token).chat.completions.create(
        model="chat",
        messages=[{"role": "user", "content": question}],
        temperature=0,
        seed=1,
        max_tokens=7,
        stream=True,
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == native
    assert "Paris" in native


def test_eight_requests_at_once_each_get_their_own_answer(live):
    capitals = {
        "France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin",
        "Spain": "Madrid", "Egypt": "Cairo", "Russia": "Moscow", "China": "Beijing",
    }  # fmt: skip
    device = live.device()

    def ask(country):
        question = f"What is the capital of {country}?"
        return respond(device, question, "chat", temperature=0, max_output_tokens=9)["output_text"]

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(ask, capitals))
    for capital, answer in zip(capitals.values(), answers, strict=True):
        assert [city for city in capitals.values() if city in answer] == [capital]


def test_a_client_that_leaves_frees_the_worker(live):
    def processor_seconds():
        return sum(sum(w.cpu_times()[:2]) for w in psutil.Process(live.process.pid).children())

    def resting():
        before = processor_seconds()
        time.sleep(0.3)
        return processor_seconds() - before < 0.02

    with open_stream(live.device(), "Tell a story.", "chat", **ENDLESS) as reply:
        stream = events(reply)
        next(stream), next(stream)
        assert not resting()
    # Left alone, the answer would run to the end of the context, which takes minutes.
    wait_until(resting, "the worker to rest", seconds=15)


def test_a_prompt_past_the_context_is_refused_with_both_counts(live):
    device = live.device()
    request = {"model": "chat", "input": "word " * 9000, "stream": True}
    detail = problem(device.post(f"{API}/responses", json=request), 400, "context_length_exceeded")
    assert re.search(r"9,?0\d\d", detail)
    assert re.search(r"8,?192", detail)
    assert "truncation" in detail
