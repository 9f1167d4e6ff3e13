"""Kills the worker, the gateway or both at random moments, under mixed load on the real model."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import httpx2
import psutil
import pytest

from tests.support import models
from tests.support.lmsp import API, open_events, open_stream
from tests.support.service import Service, events, wait_until
from tests.support.whole_answers import RECORD, check_task, exactly

pytestmark = pytest.mark.slow

ROUNDS = int(os.environ.get("CHAOS_ROUNDS", 6))
SEED = int(os.environ.get("CHAOS_SEED", 1))
TOKENS = 24
PATIENCE = 1000
ENDS = {"response.completed", "response.failed", "response.cancelled"}


@dataclass
class Accepted:
    id: str
    request: dict
    seen: list = field(default_factory=list)
    interruptions: int = 0


def submit_until_accepted(device, request, key):
    for _ in range(PATIENCE):
        with suppress(httpx2.TransportError):
            body = {"kind": "response", "request": request}
            reply = device.post(f"{API}/tasks", json=body, headers={"Idempotency-Key": key})
            assert reply.status_code in {202, 503}, reply.text
            if reply.status_code == 202:
                return Accepted(reply.json()["id"], request)
        time.sleep(0.1)
    raise AssertionError("the service never took the task")


def follow_to_the_end(device, accepted):
    for _ in range(PATIENCE):
        if accepted.seen and accepted.seen[-1][1]["type"] in ENDS:
            return
        had = len(accepted.seen)
        try:
            with open_events(device, accepted.id, had) as reply:
                assert reply.status_code == 200, f"{accepted.id} is lost"
                accepted.seen.extend(events(reply))
        except httpx2.TransportError:
            accepted.interruptions += len(accepted.seen) > had
            time.sleep(0.1)


def submit_tasks(device, model, name, finished):
    chance, accepted = random.Random(f"{SEED}/{name}"), []
    while not finished.is_set():
        shape = chance.choice([exactly(TOKENS), exactly(TOKENS), RECORD])
        request = {"model": model, "input": f"Describe animal {chance.random():.3f}.", **shape}
        accepted.append(submit_until_accepted(device, request, f"{name}/{len(accepted)}"))
        follow_to_the_end(device, accepted[-1])
    return accepted


def stream_plainly(device, model, finished):
    """Returns the responses that were reported as completed, and so as stored."""
    completed = []
    while not finished.wait(0.3):
        with (
            suppress(httpx2.TransportError),
            open_stream(device, "Hi", model, max_output_tokens=4) as reply,
        ):
            for _, event in events(reply) if reply.status_code == 200 else ():
                if event["type"] == "response.completed":
                    completed.append(event["response"])
    return completed


def strike(service, victim):
    if victim == "worker":
        for worker in psutil.Process(service.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        return
    if victim == "gateway":
        workers = psutil.Process(service.process.pid).children()
        service.process.send_signal(signal.SIGKILL)
        service.process.wait()
        _, alive = psutil.wait_procs(workers, timeout=10)
        assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    elif victim == "everything":
        for worker in psutil.Process(service.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                worker.suspend()
                worker.kill()
        service.kill()
    else:
        service.stop()
    service.start()


@pytest.mark.timeout(120 + 30 * ROUNDS)
def test_no_accepted_task_event_or_token_is_lost(tmp_path):
    model, chance, finished = models.starter(), random.Random(SEED), threading.Event()
    with ThreadPoolExecutor(4) as pool, Service(tmp_path, models=[model]) as service:
        device = service.device()
        loads = [pool.submit(submit_tasks, device, model.stem, name, finished) for name in "abc"]
        plain = pool.submit(stream_plainly, device, model.stem, finished)
        try:
            for round_ in range(ROUNDS):
                # Most blows fall in mid-answer, and some while the model is still loading.
                if chance.random() < 0.8:
                    ended = service.log.count("task completed")
                    wait_until(lambda ended=ended: service.log.count("task completed") > ended)
                time.sleep(chance.uniform(0, 0.6))
                victims = ("worker", "gateway", "everything", "stop")
                strike(service, victims[round_] if round_ < 4 else chance.choice(victims))
        finally:
            finished.set()
        tasks = [accepted for load in loads for accepted in load.result()]
        for accepted in tasks:
            check_task(device, accepted.id, accepted.request, accepted.seen)
        for response in plain.result():
            assert device.get(f"{API}/responses/{response['id']}").json() == response
        listed, page = [], {"next": "~"}
        while page["next"]:
            page = device.get(f"{API}/tasks", params={"after": page["next"]}).json()
            listed += [entry["id"] for entry in page["data"]]
        assert sorted(listed) == sorted(accepted.id for accepted in tasks)
    cut = sum(accepted.interruptions > 0 for accepted in tasks)
    print(f"{ROUNDS} rounds: {len(tasks)} tasks, {cut} of them cut off in mid-stream")
