"""Bodies that are large, deep or slow."""

import json
import socket
from contextlib import contextmanager

import pytest

from appliance.protocol.json_text import MAX_NESTING, MAX_VALUES
from tests.support.lmsp import API, backend_status, ended, open_stream, problem, respond
from tests.support.scripted import MODEL, script
from tests.support.service import Service, wait_until


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    config = "limits = {request_memory = 400000, body = 1000000}"
    with Service(tmp_path_factory.mktemp("tight"), scripted=True, config=config) as service:
        yield service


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


def test_large_bodies_and_replies_share_a_limit_that_does_not_stop_a_chat(tight):
    large = {"model": MODEL, "input": "hi", "instructions": "x" * 500_000}
    device = tight.device()
    stored = f"{API}/responses/{device.post(f'{API}/responses', json=large).json()['id']}"

    def refused():
        reply = device.post(f"{API}/responses", json=large | {"store": False})
        return reply.status_code == 429 and reply

    # Each part is small enough never to be refused itself.
    part = json.dumps(large | {"instructions": "x" * 210_000})
    with (
        unfinished(tight, tight.token(), f"{API}/responses", part) as finish,
        unfinished(tight, tight.token(), f"{API}/responses", part),
    ):
        for refusal in wait_until(refused), device.get(f"{stored}/request"):
            assert "limits.request_memory" in problem(refusal, 429, "rate_limited")
            assert refusal.headers["Retry-After"]
        respond(device, "a chat")
        assert device.get(stored).status_code == 200
        assert finish() == 200
    wait_until(lambda: not refused())


def test_the_stored_items_that_a_body_refers_to_count_as_its_own(tight):
    device = tight.device()
    said = {"model": MODEL, "input": "x" * 200_000}
    items = [device.post("/v1/responses", json=said).json()["output"][0] for _ in range(3)]
    references = [{"type": "item_reference", "id": item["id"]} for item in items]
    assert device.post("/v1/responses", json=said | {"input": references[:1]}).status_code == 200
    refusal = device.post("/v1/responses", json=said | {"input": references})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (413, "too_large")


def test_a_client_that_leaves_with_its_last_byte_leaves_no_work(scripted):
    body = json.dumps({"model": MODEL, "input": script({"sleep": 200})})
    head = f"POST /v1/responses HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    request = f"{head}Authorization: Bearer {scripted.token()}\r\n\r\n{body}".encode()
    before = scripted.log.count("status=left")
    with socket.create_connection(("127.0.0.1", scripted.port)) as connection:
        connection.send(request, socket.MSG_MORE)  # Held back, to go with the close.
    wait_until(lambda: scripted.log.count("status=left") > before, seconds=20)
    assert backend_status(scripted)["running"] == 0


def test_the_choices_of_a_large_request_take_turns_and_those_of_a_small_one_do_not(scripted):
    def running_at_first_output(size):
        steps = script("a", {"sleep": 200})
        with open_stream(scripted.device(), steps, n=3, instructions="x" * size):
            running = backend_status(scripted)["running"]
        wait_until(lambda: backend_status(scripted)["running"] == 0)
        return running

    assert [running_at_first_output(size) for size in (1000, 17 * 2**20)] == [3, 1]
