"""A chat client that takes as little of the processor as it can from the server that it times."""

import json
import socket
import time
from dataclasses import dataclass
from http.client import HTTPConnection


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    tokens: int
    sent: float
    first: float
    done: float

    @property
    def first_token(self):
        return self.first - self.sent


def post(server, path, body):
    """Returns the connection's socket and the reply, once its headers are in."""
    connection = HTTPConnection("127.0.0.1", server.port, timeout=1800)
    headers = {"Content-Type": "application/json", "Connection": "close"}
    headers["Authorization"] = f"Bearer {server.token}"
    connection.request("POST", path, json.dumps(body).encode(), headers)
    sock = connection.sock
    reply = connection.getresponse()
    if reply.status >= 300:
        raise RuntimeError(f"{server.name} answered {reply.status}: {reply.read()[:300]}")
    return sock, reply


def chat(server, messages, max_tokens, **fields):
    body = {
        "model": "chat",
        "messages": messages,
        "max_tokens": max_tokens,
        "temperature": 0.8,
        "top_p": 0.95,
        "stream": True,
        "stream_options": {"include_usage": True},
        **fields,
    }
    sent = time.perf_counter()
    sock, reply = post(server, "/v1/chat/completions", body)
    with reply:
        chunks = []
        while (line := reply.readline()) and not _text(chunks := chunks + _chunks(line)):
            pass
        first = time.perf_counter()
        if line:
            # From here only the end matters, so the client sleeps instead of waking for each token.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 2**16)
        rest = reply.read()
    done = time.perf_counter()
    chunks += _chunks(rest)
    usage = next((chunk["usage"] for chunk in reversed(chunks) if chunk.get("usage")), None)
    if usage is None:
        raise RuntimeError(f"{server.name} did not finish its answer: {chunks[-1:]}")
    return Answer(
        _text(chunks), usage["prompt_tokens"], usage["completion_tokens"], sent, first, done
    )


def embed(server, texts):
    """Returns the seconds that it took."""
    sent = time.perf_counter()
    _, reply = post(server, "/v1/embeddings", {"model": "embedder", "input": texts})
    with reply:
        content = reply.read()
    took = time.perf_counter() - sent
    assert len(json.loads(content)["data"]) == len(texts)
    return took


def _chunks(data):
    return [json.loads(line[5:]) for line in data.split(b"\n") if line.startswith(b"data: {")]


def _text(chunks):
    choices = (choice for chunk in chunks for choice in chunk.get("choices", ()))
    return "".join(choice["delta"].get("content") or "" for choice in choices)
