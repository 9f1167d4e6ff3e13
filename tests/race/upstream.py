"""What the appliance costs in front of another runtime. Yields as the checks of budgets.py do."""

from statistics import median
from types import SimpleNamespace

from tests.backends.upstream.kit import config
from tests.race import client, servers
from tests.race.inputs import Inputs
from tests.support.service import Service

_HELLO = [{"role": "user", "content": "Say hello."}]


def upstream(run):
    """One llama-server, asked in turns directly and through an appliance on the same cores."""
    run.folder.mkdir(parents=True, exist_ok=True)
    binary = servers.llama_server_binary()
    with servers.LlamaServer("llama-server", run.folder, run.model, binary) as direct:
        url = f"http://127.0.0.1:{direct.port}"
        with Service(
            run.folder, config=config({"name": "up", "kind": "openai", "url": url})
        ) as box:
            front = SimpleNamespace(name="appliance", port=box.port, token=box.token())
            model = box.http().get(f"{url}/v1/models").json()["data"][0]["id"]

            def pairs(count, messages, tokens):
                # The prompt is in the server's cache for both, and the seed gives both one answer.
                client.chat(front, messages, 1, model=model)
                for seed in range(count):
                    answers = {
                        server.name: client.chat(server, messages, tokens, model=model, seed=seed)
                        for server in ((direct, front) if seed % 2 else (front, direct))
                    }
                    yield answers[direct.name], answers[front.name]

            added = median(b.first_token - a.first_token for a, b in pairs(100, _HELLO, 2))
            yield "added to an upstream's first token", f"{added * 1000:.1f} ms", "5 ms"
            kept = median(_rate(b) / _rate(a) for a, b in pairs(10, Inputs(0, 1).story(), 200))
            yield "an upstream's throughput through the appliance", f"{kept:.3f}", "at least 0.97"


def _rate(answer):
    return answer.tokens / (answer.done - answer.sent)
