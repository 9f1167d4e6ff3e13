"""Bodies that are large, deep or slow."""

import json
import socket
from contextlib import contextmanager

import pytest

from appliance.protocol.json_text import MAX_NESTING, MAX_VALUES
from tests.support.lmsp import API, ended, problem, respond
from tests.support.scripted import MODEL
from tests.support.service import Service, wait_until


@contextmanager
def unfinished(service, token, path, body):
    """A request that lacks its last byte. The function sends that, and returns the status."""
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body[:-1]}".encode())

        def finish():
            connection.sendall(body[-1:].encode())
            return int(connection.recv(12)[-3:])

        yield finish


@pytest.mark.parametrize("path", ["devices", "pairing-codes"])
def test_an_admin_revoked_while_its_body_arrives_admits_nobody(scripted, path):
    admin, owner = scripted.token(admin=True), scripted.owner()
    with unfinished(scripted, admin, f"{API}/{path}", '{"name": "x", "role": "admin"}') as finish:
        wait_until(lambda: owner.get(f"{API}/devices").json()["data"][-1]["last_seen_at"])
        assert scripted.http(admin).delete(f"{API}/devices/self").status_code == 204
        assert finish() == 401


def test_the_deepest_body_that_is_accepted_can_be_read_back(scripted):
    def post(levels):
        parameters = json.loads('{"a":' * (levels - 4) + "1" + "}" * (levels - 4))
        request = {"model": MODEL, "input": "x", "tools": [{"name": "f", "parameters": parameters}]}
        return device.post(f"{API}/tasks", json={"kind": "response", "request": request})

    device = scripted.device()
    response = ended(device, post(MAX_NESTING).json()["id"])["result"]
    assert device.get(f"{API}/responses/{response['id']}/request").status_code == 200
    assert "nests" in problem(post(MAX_NESTING + 1), 400, "invalid_json")


def test_too_many_values_are_refused_and_as_many_commas_in_a_text_are_not(scripted):
    device = scripted.device()
    refusal = device.post(f"{API}/responses", content="[" + "{}," * MAX_VALUES + "0]")
    assert "JSON values" in problem(refusal, 413, "too_large")
    respond(device, "hi", instructions="," * MAX_VALUES, store=False)


def test_large_bodies_share_a_limit_that_does_not_stop_a_chat(tmp_path):
    large = {"model": MODEL, "input": "hi", "instructions": "x" * 500_000, "store": False}
    with Service(tmp_path, scripted=True, config="limits.request_memory = 400000") as service:
        device = service.device()

        def refused():
            reply = device.post(f"{API}/responses", json=large)
            return reply.status_code == 429 and reply

        # Each part is small enough never to be refused itself.
        part = json.dumps(large | {"instructions": "x" * 210_000})
        with (
            unfinished(service, service.token(), f"{API}/responses", part) as finish,
            unfinished(service, service.token(), f"{API}/responses", part),
        ):
            refusal = wait_until(refused)
            assert "limits.request_memory" in problem(refusal, 429, "rate_limited")
            assert refusal.headers["Retry-After"]
            respond(device, "a chat")
            assert finish() == 200
        wait_until(lambda: not refused())
