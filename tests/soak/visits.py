"""What a device does. Each visit checks its own answer, and notes what the appliance now keeps."""

import json
import math
import socket
import struct
import time

from tests.support.lmsp import API, follow, open_stream, problem, submit, task
from tests.support.sdks import ollama_client, openai_client, says
from tests.support.service import events, text_in
from tests.support.whole_answers import (
    RECORD,
    SCHEMA,
    check_record,
    check_response,
    check_task,
    exactly,
)

EMBEDDER = "embedder"
TOKENS = 8


class Device:
    def __init__(self, service, ledger, chance):
        self.service, self.ledger, self.chance = service, ledger, chance
        self.token = service.token()
        self.lmsp = service.http(self.token)
        self.openai = openai_client(service, self.token, strict=False)
        self.ollama = ollama_client(service, self.token)

    def close(self):
        for client in self.lmsp, self.openai, self.ollama:
            client.close()

    def question(self):
        return f"Describe animal {self.chance.randrange(10**4)}."

    def keep(self, path):
        self.ledger.note(self.lmsp, path)


def _respond(device, model, **fields):
    request = {"model": model, "input": device.question(), **fields}
    reply = device.lmsp.post(f"{API}/responses", json=request)
    assert reply.status_code == 200, reply.text
    check_response(request, reply.json())
    return reply.json()


def _unit_vectors(vectors, count):
    assert len(vectors) == count
    assert all(math.isclose(math.hypot(*vector), 1, abs_tol=1e-3) for vector in vectors)


def lmsp_stream(device, model):
    with open_stream(device.lmsp, device.question(), model, **exactly(TOKENS)) as reply:
        assert reply.status_code == 200, reply.read()
        seen = list(events(reply))
    response = seen[-1][1]["response"]
    assert response["status"] == "completed", response["error"]
    assert text_in(seen) == response["output_text"]
    check_response(exactly(TOKENS), response)
    device.keep(f"{API}/responses/{response['id']}")


def lmsp_conversation(device, model):
    earlier = _respond(device, model, **exactly(4))
    later = _respond(device, model, previous_response_id=earlier["id"], **exactly(4))
    assert later["usage"]["input_tokens"] > earlier["usage"]["input_tokens"] + 4
    device.keep(f"{API}/responses/{later['id']}")


def lmsp_deletion(device, model):
    path = f"{API}/responses/{_respond(device, model, **exactly(2))['id']}"
    assert device.lmsp.delete(path).status_code == 204
    problem(device.lmsp.get(path), 404, "not_found")


def lmsp_task(device, model, meanwhile=lambda: None):
    """Its follower loses the connection after the first output, and comes back."""
    request = device.chance.choice([exactly(2 * TOKENS), exactly(2 * TOKENS), RECORD])
    task_id = submit(device.lmsp, device.question(), model, **request)
    seen = follow(device.lmsp, task_id, most=2)
    meanwhile()
    seen += follow(device.lmsp, task_id, after=len(seen))
    check_task(device.lmsp, task_id, request, seen)
    device.keep(f"{API}/tasks/{task_id}")


def lmsp_cancelled_task(device, model):
    task_id = submit(device.lmsp, device.question(), model, **exactly(500))
    seen = follow(device.lmsp, task_id, most=2) if device.chance.random() < 0.7 else []
    assert device.lmsp.post(f"{API}/tasks/{task_id}/cancel").json()["status"] == "cancelled"
    assert task(device.lmsp, task_id)["result"]["output_text"].startswith(text_in(seen))
    device.keep(f"{API}/tasks/{task_id}")


def openai_stream(device, model):
    *chunks, last = device.openai.chat.completions.create(
        model=model,
        messages=says(device.question()),
        max_tokens=TOKENS // 2,
        n=2,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert {c.index for chunk in chunks for c in chunk.choices if c.finish_reason} == {0, 1}
    assert 0 < last.usage.completion_tokens <= TOKENS


def openai_tool_call(device, model):
    tool = {"type": "function", "function": {"name": "note", "parameters": SCHEMA}}
    answer = device.openai.chat.completions.create(
        model=model,
        messages=says(device.question()),
        tools=[tool],
        tool_choice="required",
        parallel_tool_calls=False,
    )
    (call,) = answer.choices[0].message.tool_calls
    check_record(call.function.arguments)


def openai_background(device, model):
    *_, last = device.openai.responses.create(
        model=model, input=device.question(), max_output_tokens=TOKENS, background=True, stream=True
    )
    assert last.type in {"response.completed", "response.incomplete"}, last
    assert device.openai.responses.retrieve(last.response.id).output == last.response.output
    device.keep(f"/v1/responses/{last.response.id}")


def openai_embeddings(device, _):
    texts = [device.question() for _ in range(device.chance.randint(1, 8))]
    answer = device.openai.embeddings.create(model=EMBEDDER, input=texts)
    _unit_vectors([entry.embedding for entry in answer.data], len(texts))


def ollama_stream(device, model):
    *_, last = device.ollama.chat(
        model, says(device.question()), stream=True, options={"num_predict": TOKENS}
    )
    assert last.done
    assert 0 < last.eval_count <= TOKENS


def ollama_record(device, model):
    check_record(device.ollama.generate(model, device.question(), format=SCHEMA).response)


def ollama_embeddings(device, _):
    _unit_vectors(device.ollama.embed(EMBEDDER, device.question()).embeddings, 1)


def dropped_connection(device, model):
    """Resets the connection in the body, in the queue or in the answer."""
    path, fields = device.chance.choice(
        [
            (f"{API}/responses", {"input": device.question(), **exactly(500)}),
            ("/v1/chat/completions", {"messages": says(device.question()), "max_tokens": 500}),
            ("/api/chat", {"messages": says(device.question()), "options": {"num_predict": 500}}),
        ]
    )
    moment = device.chance.choice(["body", "queue", "answer"])
    body = json.dumps({"model": model, "stream": moment == "answer", **fields})
    head = f"Host: localhost\r\nAuthorization: Bearer {device.token}\r\nContent-Length: {len(body)}"
    request = f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()
    with socket.create_connection(("127.0.0.1", device.service.port), 240) as line:
        line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        line.sendall(request[:-10] if moment == "body" else request)
        if moment == "answer":
            assert line.recv(1)
        time.sleep(device.chance.uniform(0, 0.1))


def revoked_in_mid_task(device, model):
    guest = device.service.token()
    with device.service.http(guest) as client:
        follow(client, submit(client, device.question(), model, **exactly(500)), most=2)
        assert client.delete(f"{API}/devices/self").status_code == 204
        problem(client.get(f"{API}/tasks"), 401, "invalid_token")


def listing(device, model):
    assert model in [entry.id for entry in device.openai.models.list()]
    assert device.ollama.ps().models
    assert device.lmsp.get(f"{API}/tasks?limit=5").status_code == 200
    assert "lmsp_memory_bytes" in device.lmsp.get("/metrics").text


def refusals(device, model):
    post = device.lmsp.post
    problem(post(f"{API}/responses", content=b"{" * 50_000), 400, "invalid_json")
    unknown = {"model": device.question(), "input": "Hi"}
    problem(post(f"{API}/responses", json=unknown), 404, "model_not_found")
    problem(post(f"{API}/tasks", headers={"Authorization": "Bearer x"}), 401, "invalid_token")
    too_long = post("/v1/completions", json={"model": model, "prompt": "word " * 5000})
    assert "context_length_exceeded" in too_long.text, too_long.text


# With how often each is chosen.
VISITS = {
    lmsp_stream: 3,
    lmsp_conversation: 2,
    lmsp_task: 2,
    lmsp_cancelled_task: 2,
    openai_stream: 3,
    openai_tool_call: 0.3,
    openai_background: 2,
    openai_embeddings: 4,
    ollama_stream: 3,
    ollama_record: 1,
    ollama_embeddings: 4,
    dropped_connection: 6,
    revoked_in_mid_task: 1,
    listing: 4,
    refusals: 4,
}
# A killed worker is no excuse for these.
TASKS = {lmsp_task, lmsp_cancelled_task, openai_background, revoked_in_mid_task}
