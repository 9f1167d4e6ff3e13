"""A live appliance with only upstreams: one that is scripted, one dead and one frozen."""

import sys
from types import SimpleNamespace

import ollama
import openai
import pytest

from tests.backends.upstream.fake import CHAT, DROP, HANG, Fake, chunk, says
from tests.backends.upstream.kit import config
from tests.support import lmsp
from tests.support.sdks import ollama_client, openai_client
from tests.support.service import Service, free_port, wait_until

KEY = "sesame-0123456789"
HELLO = [{"role": "user", "content": "Hello"}]
# The engine's libraries cannot be imported, as where the extra is not installed.
WITHOUT_ENGINE = """
import sys
sys.modules.update(dict.fromkeys("llama_cpp numpy gguf llguidance PIL jsonschema_rs".split()))
from appliance.backends.upstream import backend
from appliance.cli import main
backend._OPENING_SECONDS = 0  # Or requests would wait that long for the frozen upstream.
main()
"""


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstreams")
    (folder / "upstream.key").write_text(KEY)
    with Fake() as fake, Fake() as frozen:
        frozen.replies["/v1/models"] = [HANG]
        dead = f"http://127.0.0.1:{free_port()}"
        upstreams = config(
            frozen.settings(name="frozen"),
            {"name": "dead", "kind": "ollama", "url": dead},
            fake.settings(key_file=str(folder / "upstream.key")),
        )
        service = Service(folder, config=upstreams, env={"ALL_PROXY": dead, "HTTP_PROXY": dead})
        service.command = (sys.executable, "-c", WITHOUT_ENGINE, "serve")
        with service:
            wait_until(lambda: "upstream available" in service.log)
            token = service.token()
            yield SimpleNamespace(
                fake=fake, service=service, token=token, device=service.http(token)
            )


def test_an_upstream_answers_on_every_interface_and_never_sees_the_token(box):
    box.fake.replies[CHAT] = says("Hi\u2028", "😀")
    assert [model.id for model in openai_client(box.service, box.token).models.list()] == ["up/m"]
    chat = openai_client(box.service, box.token).chat.completions.create(model="m", messages=HELLO)
    lines = ollama_client(box.service, box.token).chat("up/m", HELLO, stream=True)
    assert {
        chat.choices[0].message.content,
        "".join(line.message.content for line in lines),
        lmsp.respond(box.device, "Hello", "m")["output_text"],
    } == {"Hi\u2028😀"}
    assert {seen.headers["Authorization"] for seen in box.fake.requests} == {f"Bearer {KEY}"}
    assert box.token not in str([(str(seen.headers), seen.body) for seen in box.fake.requests])


def test_an_error_comes_in_the_callers_format_and_neither_it_nor_the_key_is_logged(box):
    box.fake.replies[CHAT] = (400, {"error": {"message": f"private words, key {KEY}"}})
    with pytest.raises(openai.BadRequestError, match=r"private words, key \[key]"):
        openai_client(box.service, box.token).chat.completions.create(model="m", messages=HELLO)
    with pytest.raises(ollama.ResponseError, match="private words") as raised:
        ollama_client(box.service, box.token).chat("m", HELLO)
    assert raised.value.status_code == 400
    failed = lmsp.ended(box.device, lmsp.submit(box.device, "Hello", "m"))
    assert failed["error"]["code"] == "invalid_request"
    status = box.service.owner().get(f"{lmsp.API}/status").text
    assert "connection refused" in status
    assert KEY not in box.service.log + status + str(failed)
    assert "private" not in box.service.log + status


def test_a_task_that_loses_its_upstream_in_mid_answer_keeps_what_it_had(box):
    box.fake.replies[CHAT] = [chunk(content="So far"), DROP]
    task = lmsp.ended(box.device, lmsp.submit(box.device, "Hello", "m"))
    assert (task["status"], task["error"]["code"]) == ("failed", "upstream_error")
    assert task["result"]["output_text"] == "So far"


def test_a_dead_upstream_refuses_a_request_and_keeps_a_task_waiting(box):
    reply = box.device.post(f"{lmsp.API}/responses", json={"model": "dead/m", "input": "Hello"})
    assert "dead" in lmsp.problem(reply, 503, "backend_unavailable")
    assert reply.headers["Retry-After"]
    task_id = lmsp.submit(box.device, "Hello", "dead/m")
    wait_until(lambda: lmsp.task(box.device, task_id)["error"])
    assert lmsp.task(box.device, task_id)["status"] == "queued"
