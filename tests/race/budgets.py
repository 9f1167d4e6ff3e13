"""What everything around the engine may cost. Each check yields what, the figure and its budget."""

import asyncio
import json
import os
import selectors
import socket
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from http.client import HTTPConnection, HTTPSConnection
from statistics import median, quantiles

from appliance.config import Settings
from appliance.engine.native import mirror
from appliance.engine.native.model import Model
from appliance.protocol.base import new_id, now
from appliance.protocol.tasks import Task
from appliance.store import open_store
from appliance.store.tasks import Entry, Progress, Submission
from tests.race import client, report, servers
from tests.race.inputs import Inputs
from tests.race.upstream import upstream
from tests.support import lmsp
from tests.support.lan import Lan
from tests.support.scripted import MODEL, script
from tests.support.service import LMSP, Service, events, free_port
from tests.support.stores import turn

_HELLO = [{"role": "user", "content": "hello"}]
_STREAMS = {
    "LMSP": ("/lmsp/v1/responses", {"input": _HELLO}),
    "OpenAI": ("/v1/chat/completions", {"messages": _HELLO}),
    "Ollama": ("/api/chat", {"messages": _HELLO}),
}


def timed(action, times):
    seconds = []
    for _ in range(times):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return median(seconds)


def first_token(run):
    """The scripted backend answers at once, so all of the wait is the gateway's."""

    def waits(service, scheme, connection):
        headers = {"Authorization": f"Bearer {service.token()}"}
        for name, (path, fields) in _STREAMS.items():
            body, seconds = json.dumps({"model": MODEL, "stream": True, **fields}).encode(), []
            for _ in range(100):
                began = time.perf_counter()
                connection.request("POST", path, body, headers)
                reply = connection.getresponse()
                while b"hello" not in reply.readline():
                    pass
                seconds.append(time.perf_counter() - began)
                reply.read()
            yield f"first token, {name}, {scheme}", f"{median(seconds) * 1000:.1f} ms", "5 ms"

    with Service(run.folder, scripted=True) as service:
        yield from waits(service, "plain", HTTPConnection("127.0.0.1", service.port))
    if os.geteuid():
        yield "first token over TLS", "needs root, for a network namespace", "5 ms"
        return
    port = free_port()
    config = f"lan = {{enabled = true, port = {port}}}"
    with (
        Lan() as lan,
        lan.host("192.168.77.2").entered(),
        Service(run.folder / "tls", scripted=True, config=config) as service,
    ):
        trust = ssl.create_default_context(cadata=service.http().get("/authority.crt").text)
        yield from waits(service, "TLS", HTTPSConnection("127.0.0.1", port, context=trust))


def task(run):
    def rate(as_task, seed):
        request = {"model": "chat", "max_output_tokens": 200, "seed": seed}
        messages = Inputs(seed, 1).story()
        began = time.perf_counter()
        if as_task:
            seen = lmsp.follow(device, lmsp.submit(device, messages, **request))
        else:
            with lmsp.open_stream(device, messages, **request) as reply:
                seen = list(events(reply))
        return seen[-1][1]["response"]["usage"]["output_tokens"] / (time.perf_counter() - began)

    with servers.Appliance(run.folder, run.model) as appliance:
        ratios = []
        for seed in range(6):
            rates = {}
            for as_task in (seed % 2 == 0, seed % 2 == 1):
                # A new device has nothing cached.
                device = appliance.service.device()
                rates[as_task] = rate(as_task, seed)
            ratios.append(rates[True] / rates[False])
    yield "a task's speed against a plain stream's", f"{median(ratios):.2f}", "at least 0.95"


def streams(run):
    count, events_each = 200, 500
    pause = 0.017  # Under a fiftieth of a second, since each wait lasts a little longer than asked.
    request = {"model": MODEL, "input": script({"count": events_each}, pause=pause), "stream": True}
    body = json.dumps(request)
    with Service(run.folder, scripted=True) as service, selectors.DefaultSelector() as selector:
        head = (
            f"POST /lmsp/v1/responses HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            f"Authorization: Bearer {service.token()}\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        began = time.perf_counter()
        for _ in range(count):
            stream = socket.create_connection(("127.0.0.1", service.port))
            stream.sendall((head + body).encode())
            selector.register(stream, selectors.EVENT_READ, bytearray())
        probe, waits, completed = HTTPConnection("127.0.0.1", service.port), [], 0

        def describe():
            probe.request("GET", "/.well-known/lmsp.json")
            probe.getresponse().read()

        while selector.get_map():
            waits.append(timed(describe, 1))
            time.sleep(0.01)
            for key, _ in selector.select(0):
                key.data.extend(data := key.fileobj.recv(2**20))
                if not data:
                    completed += b"event: response.completed" in key.data
                    selector.unregister(key.fileobj).fileobj.close()
        rate = events_each / (time.perf_counter() - began)
    yield "200 streams of 50 events a second", f"{completed} held, at {rate:.0f} a second", "200"
    p99 = quantiles(waits, n=100, method="inclusive")[98]
    yield "the description meanwhile, 99th percentile", f"{p99 * 1000:.0f} ms", "50 ms"


def embeddings(run):
    (run.folder.parent / "embed").mkdir(exist_ok=True)
    with ExitStack() as stack:
        # The tunings are about generating.
        field = [stack.enter_context(each) for each in run.embedders if " " not in each.name]
        for count, rounds in ((1, 30), (256, 3)):
            seconds = {server.name: [] for server in field}
            for number in range(rounds):
                inputs = Inputs(f"{count}/{number}", 1)
                texts = [inputs.prose(12) for _ in range(count)]
                for server in field:
                    time.sleep(0.05)
                    seconds[server.name].append(client.embed(server, texts))
            ours, *peers = (f"{name} {median(s) * 1000:.1f} ms" for name, s in seconds.items())
            yield f"embedding {count} short text{'s' * (count > 1)}", ours, ", ".join(peers)


def start(run):
    service, seconds = Service(run.folder, models=[run.model]), []
    for number in range(4):
        began = time.perf_counter()
        service.launch()
        while len(seconds) <= number:
            with suppress(OSError):
                probe = HTTPConnection("127.0.0.1", service.port)
                probe.request("GET", "/.well-known/lmsp.json")
                probe.getresponse().read()
                seconds.append(time.perf_counter() - began)
            time.sleep(0.01)
        service.stop()
    yield "from start to a served description", f"{median(seconds[1:]):.2f} s", "1.5 s"
    show_help = timed(lambda: subprocess.run([*LMSP, "--help"], check=True, capture_output=True), 5)
    yield "`lmsp --help`", f"{show_help:.2f} s", "0.3 s"


def idle(run):
    with servers.Appliance(run.folder, run.model) as appliance:
        inputs = Inputs(0, 1)
        client.chat(appliance, inputs.opening(inputs.prose(400)), 32)
        (listed,) = appliance.service.device().get(f"{lmsp.API}/models").json()["data"]
        servers.settle([appliance])
        gateway, *workers = appliance.processes()
        before = sum(sum(process.cpu_times()[:2]) for process in (gateway, *workers))
        time.sleep(10)
        share = (sum(sum(process.cpu_times()[:2]) for process in (gateway, *workers)) - before) / 10
        yield "idle: the gateway's memory", f"{gateway.memory_info().rss / 1e6:.0f} MB", "120 MB"
        yield "idle: processor", f"{share:.1%}", "1%"
        beyond = sum(worker.memory_info().rss for worker in workers) - run.model.stat().st_size
    beyond -= listed["context_length"] * _bytes_a_token(run.model) + mirror.FIRST_BYTES
    yield "a worker's memory beyond its weights and caches", f"{beyond / 1e6:.0f} MB", "150 MB"


def _bytes_a_token(file):
    """Of 16-bit keys and values, in a model whose layers are all alike."""
    keys = "block_count", "embedding_length", "attention.head_count", "attention.head_count_kv"
    with Model(file, vocab_only=True) as model:
        layers, width, heads, kv_heads = (int(model.described(key)) for key in keys)
        head = int(model.described("attention.key_length") or width // heads)
    return 2 * 2 * layers * kv_heads * head


def stored(run):
    async def fill(service, owner, count):
        settings = Settings(state_dir=service.state_dir, key_file=service.key_file)
        async with open_store(settings) as store:

            async def add():
                added = turn("word " * 30)
                task = Task(
                    id=new_id("task"), kind="response", status="queued", created_at=now(), model="m"
                )
                await store.tasks.add(
                    owner,
                    task,
                    Submission(work={"kind": "response", "request": added.request}, seed=0),
                    None,
                )
                ended = task.model_copy(update={"status": "completed", "result": added.response})
                await store.tasks.end(owner, ended, Entry(1, 0, Progress()), added)

            for _ in range(count // 100):
                await asyncio.gather(*(add() for _ in range(100)))

    def measure(count):
        service = Service(run.folder / str(count), scripted=True)
        with service:
            token = service.token()
            owner = service.http(token).get(f"{lmsp.API}/devices/self").json()["id"]
        asyncio.run(fill(service, owner, count))
        with service:
            device = service.http(token)
            task_id = lmsp.submit(device, script({"count": 20}))
            response_id = lmsp.ended(device, task_id)["result"]["id"]
            return {
                "listing": timed(lambda: device.get(f"{lmsp.API}/tasks"), 50),
                "resuming": timed(lambda: lmsp.follow(device, task_id, 10), 50),
                "continuing": timed(
                    lambda: lmsp.respond(device, "x", previous_response_id=response_id), 50
                ),
            }

    few, many = measure(100), measure(100_000)
    for name in few:
        figure = f"{many[name] * 1000:.1f} ms against {few[name] * 1000:.1f} ms"
        yield f"{name} with 100,000 stored responses, against 100", figure, "twice as long"


BUDGETS = {
    check.__name__.replace("_", "-"): check
    for check in (first_token, task, streams, embeddings, start, idle, stored, upstream)
}


def table(names, folder, run):
    lines = []
    for name in names:
        run.folder = folder / name
        for line in BUDGETS[name](run):
            print(*line, sep=" | ", file=sys.stderr)
            lines.append(line)
    return report.markdown(("what", "measured", "budget"), lines)
