"""Measure what each kind of input costs at a usual size and at ten times that. Needs Linux."""

import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support import models
from tests.support.lmsp import API
from tests.support.sdks import says
from tests.support.service import Service

CHAT = "/v1/chat/completions"
# A small context and one token of answer keep the model's own work out of the figures.
CONFIG = 'models.chat = {context = 256, truncation = "auto", sampling.max_output_tokens = 1}'


def messages(count):
    """All alike, so that what is left after the cut is in the prompt cache."""
    roles = "user", "assistant"
    return [{"role": roles[n % 2], "content": "word " * 20} for n in range(count + 1)]


def schema(count):
    properties = {f"p{number}": {"type": "string"} for number in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def tools(count):
    functions = ({"name": f"f{number}", "parameters": schema(8)} for number in range(count))
    return [{"type": "function", "function": function} for function in functions]


KINDS = (
    ("bytes of text", 500_000, CHAT, lambda n: {"messages": says("word " * (n // 5))}),
    ("messages, LMSP", 1000, f"{API}/responses", lambda n: {"input": messages(n)}),
    ("messages, OpenAI", 1000, CHAT, lambda n: {"messages": messages(n)}),
    ("messages, Ollama", 1000, "/api/chat", lambda n: {"messages": messages(n)}),
    ("tools", 50, CHAT, lambda n: {"tools": tools(n), "tool_choice": "required"}),
    ("properties of a schema", 140, "/api/chat", lambda n: {"format": schema(n)}),
    ("stop strings", 6, CHAT, lambda n: {"stop": [f"{k}{'ab' * 500}" for k in range(n)]}),
    ("biased tokens", 4000, CHAT, lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}),
    ("texts to embed", 100, "/v1/embeddings", lambda n: {"model": "embedder", "input": ["a"] * n}),
)


def body(fields):
    return json.dumps({"model": "chat", "messages": says("Hi"), **fields}).encode()


@contextmanager
def measured(gateway):
    """Fills the list with the processor's milliseconds and the peak's rise in MiB."""

    def seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def peak():
        texts = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
        return sum(int(re.search(r"VmHWM:\s*(\d+)", text)[1]) for text in texts) / 1024

    processes, costs = [gateway, *gateway.children()], []
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
    before = seconds(), peak()
    yield costs
    costs += round(1000 * (seconds() - before[0])), round(peak() - before[1])


def flood(device, gateway, count, fields):
    """Sends `count` bodies of 60 MB at once, while another client asks for the health."""
    content = body({"messages": says("word " * 12_000_000), **fields})

    def send():
        pieces = (content[at : at + 2**20] for at in range(0, len(content), 2**20))
        return device.post(CHAT, content=pieces).status_code

    longest = 0
    with measured(gateway) as costs, ThreadPoolExecutor(count) as pool:
        sent = [pool.submit(send) for _ in range(count)]
        while wait(sent, timeout=0.02).not_done:
            longest = max(longest, device.get("/healthz").elapsed.total_seconds())
    statuses = sorted(each.result() for each in sent)
    print(f"{count} of 60 MB {fields}: {costs[1]} MiB, longest wait {longest:.2f} s, {statuses}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        service = Service(folder, config=CONFIG)
        (service.models_dir / "chat.gguf").symlink_to(models.starter())
        (service.models_dir / "embedder.gguf").symlink_to(models.embedder())
        with service:
            device, gateway = service.device(), psutil.Process(service.process.pid)
            for name, usual, path, fields in KINDS:
                device.post(path, content=body(fields(usual)))
                for size in usual, 10 * usual:
                    content = body(fields(size))
                    with measured(gateway) as costs:
                        status = device.post(path, content=content).status_code
                    print(f"{size:8} {name:24}{costs[0]:6} ms{costs[1]:5} MiB  {status}")
            flood(device, gateway, 1, {"n": 16})
            flood(device, gateway, 16, {})


if __name__ == "__main__":
    main()
