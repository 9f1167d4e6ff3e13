import json
import socket

import pytest

from tests.support.lmsp import API, problem, respond
from tests.support.scripted import MODEL
from tests.support.service import Service, wait_until

BODY = f'{{"model": "{MODEL}", "input": "hi"}}'.encode()


def test_the_description_needs_no_token_and_its_urls_work(scripted):
    description = scripted.http().get("/.well-known/lmsp.json").json()
    assert (description["protocol"], description["versions"]) == ("lmsp", ["1.0"])
    assert description["service"]["id"].startswith("svc_")
    urls = {interface["kind"]: interface["url"] for interface in description["interfaces"]}
    device = scripted.device()
    for kind, path in (("lmsp", "/models"), ("openai", "/models"), ("ollama", "/api/tags")):
        assert MODEL in device.get(urls[kind] + path).text
    assert scripted.http().get(description["openapi"]).json()["openapi"] == "3.1.0"
    assert description["authentication"] == {
        "type": "bearer",
        "pairing_url": f"{urls['lmsp']}/pair",
    }


def test_each_interface_refuses_a_bad_token_in_its_own_format(scripted):
    for token, code in ((None, "missing_token"), ("lmsp_wrong", "invalid_token")):
        client = scripted.http(token)
        assert "lmsp token" in problem(client.get(f"{API}/models"), 401, code)
        assert "lmsp token" in client.get("/v1/models").json()["error"]["message"]
        assert "lmsp token" in client.get("/api/tags").json()["error"]
        assert client.get("/metrics").headers["WWW-Authenticate"] == "Bearer"
    assert "AUDIT token refused peer=127.0.0.1" in scripted.log
    assert "lmsp_wrong" not in scripted.log


@pytest.mark.parametrize(
    "path", ["/static/../lmsp/v1/models", "/static/%2e%2e/v1/models", "//v1/models"]
)
def test_no_spelling_of_a_path_gets_past_the_token(scripted, path):
    with socket.create_connection(("127.0.0.1", scripted.port)) as connection:
        connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert connection.recv(12)[-3:] in {b"401", b"404"}


@pytest.mark.parametrize(
    ("target", "status"),
    [("?x", b"200"), ("http://[/healthz", b"200"), ("http://localhost/v1/models", b"401")],
)
def test_a_target_that_is_no_path_is_read_as_its_path(scripted, target, status):
    with socket.create_connection(("127.0.0.1", scripted.port)) as connection:
        connection.sendall(f"GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert connection.recv(12).endswith(status)


def test_a_body_is_refused_before_it_is_sent(scripted):
    for headers, status in (
        ("", b"401"),
        (f"Authorization: Bearer {scripted.token()}\r\n", b"413"),
    ):
        with socket.create_connection(("127.0.0.1", scripted.port)) as connection:
            head = f"POST {API}/responses HTTP/1.1\r\nHost: localhost\r\n{headers}"
            connection.sendall(f"{head}Content-Length: 999999999\r\n\r\n".encode())
            assert connection.recv(12).endswith(status)


def test_a_body_of_unstated_length_is_refused_as_it_passes_the_limit(scripted):
    with socket.create_connection(("127.0.0.1", scripted.port)) as connection:
        head = f"POST {API}/pair HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        connection.sendall(f"{head}3000\r\n{' ' * 0x3000}\r\n".encode())
        assert connection.recv(12).endswith(b"413")


@pytest.mark.parametrize(
    "body",
    [
        b"\xef\xbb\xbf" + BODY,
        BODY.replace(b",", b",\r\n"),
        BODY[:-1] + b', "max_output_tokens": 8192.0, "stop": null, "tools": null, "novel": 1}',
        BODY[:-1] + b', "stop": "END"}',
        BODY.replace(b'"hi"', b'[{"role": "user", "content": [{"type": "text", "text": "hi"}]}]'),
    ],
)
def test_a_body_is_read_as_clients_really_send_it(scripted, body):
    headers = {
        "authorization": f"bearer {scripted.token()}",
        "content-type": "application/x-www-form-urlencoded",
    }
    reply = scripted.http().post(f"{API}/responses", content=body, headers=headers)
    assert reply.json()["output_text"] == "hi"


@pytest.mark.parametrize(
    ("body", "code", "named"),
    [
        (BODY[:-1], "invalid_json", "column"),
        (BODY.decode().encode("utf-16"), "invalid_json", "UTF-8"),
        (b"[" * 100_000, "invalid_json", "recursion"),
        (BODY[:-1] + b', "temperature": NaN}', "invalid_json", "column"),
        (b"[]", "invalid_request", "body"),
        (b"", "invalid_request", "model"),
        (BODY[:-1] + b', "top_k": 1.5}', "invalid_request", "top_k"),
        (BODY[:-1] + b', "tool_choice": "required"}', "invalid_request", "tool_choice"),
        (BODY.replace(b'"hi"', b'[{"type": "x"}]'), "invalid_request", "input"),
        (
            BODY.replace(
                b'"hi"', b'[{"role":"user","content":[{"type":"image","data":"http://a"}]}]'
            ),
            "invalid_request",
            "fetches no URL",
        ),
    ],
    ids=range(10),
)
def test_a_bad_body_gets_its_cause_named(scripted, body, code, named):
    assert named in problem(scripted.device().post(f"{API}/responses", content=body), 400, code)


def test_wrong_paths_and_methods_get_problems_too(scripted):
    device = scripted.device()
    assert "/v1" in problem(device.post("/chat/completions"), 404, "not_found")
    refusal = device.put(f"{API}/responses")
    problem(refusal, 405, "method_not_allowed")
    assert "POST" in refusal.headers["Allow"]


def test_the_log_holds_no_text_of_a_user_and_cannot_be_forged(scripted):
    token = scripted.token("secret name")
    device = scripted.http(token)
    respond(device, "secret prompt")
    device.get("/x%0AAUDIT forged%1b[2J?key=secret")
    wait_until(lambda: "forged" in scripted.log)
    for leak in (token, "secret", "\nAUDIT forged", "\x1b[2J"):
        assert leak not in scripted.log


def test_metrics_count_the_work(scripted):
    device = scripted.device()
    respond(device, "a b c", model="plain")
    lines = device.get("/metrics").text.splitlines()
    values = {
        name: float(value) for name, value in (x.rsplit(" ", 1) for x in lines if x[0] != "#")
    }
    assert values['lmsp_tokens_total{kind="output",model="plain"}'] >= 3
    assert values['lmsp_first_token_seconds_count{model="plain"}'] >= 1
    assert values["lmsp_memory_bytes"] > 10**7


def test_only_listed_origins_get_cors_and_a_slow_body_times_out(tmp_path):
    config = (
        'allow_origins = ["https://app.example"]\nlog_format = "json"\nlimits.stall_seconds = 0.3'
    )
    with Service(tmp_path, scripted=True, config=config) as service:
        allowed = service.http().options("/v1/models", headers={"Origin": "https://app.example"})
        assert allowed.status_code == 204
        assert allowed.headers["Access-Control-Allow-Origin"] == "https://app.example"
        refused = service.device().get(f"{API}/models", headers={"Origin": "https://evil.example"})
        assert "allow_origins" in problem(refused, 403, "origin_not_allowed")
        assert "Access-Control-Allow-Origin" not in refused.headers
        problem(service.http().get("/", headers={"Host": "evil.example"}), 403, "host_not_allowed")

        with socket.create_connection(("127.0.0.1", service.port)) as connection:
            head = f"POST {API}/pair HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
            connection.sendall(head.encode())
            assert connection.recv(12).endswith(b"408")
    entries = [json.loads(line) for line in service.log.splitlines()]
    assert {"paired", "pairing code", "request"} <= {entry["message"] for entry in entries}
