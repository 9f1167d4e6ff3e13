import json

import pytest

from tests.support.lmsp import API, backend_status, open_stream, problem, respond
from tests.support.scripted import MODEL, counted, script
from tests.support.service import Service, events, text_in, wait_until

SHOW = script({"show": "request"})


@pytest.fixture
def device(scripted):
    return scripted.device()


def post(device, text, **fields):
    return device.post(f"{API}/responses", json={"model": MODEL, "input": text, **fields})


def history(response):
    return [item["content"] for item in json.loads(response["output_text"])["input"][:-1]]


def test_a_stream_is_numbered_and_ends_once_with_the_whole_response(device):
    steps = script({"reasoning": "hm"}, {"count": 3}, {"call": "f", "arguments": {"a": 1}})
    with open_stream(device, steps) as reply:
        assert reply.headers["Content-Type"] == "text/event-stream"
        seen = list(events(reply))
    assert [number for number, _ in seen] == list(range(1, 8))
    assert (seen[0][1]["type"], seen[-1][1]["type"]) == ("response.created", "response.completed")
    response = seen[-1][1]["response"]
    assert response["output_text"] == text_in(seen) == counted(3)
    assert [item["type"] for item in response["output"]] == ["reasoning", "message", "tool_call"]
    assert response["stop_reason"] == "tool_calls"
    assert device.get(f"{API}/responses/{response['id']}").json() == response


def test_an_early_problem_keeps_its_status_and_a_late_one_is_the_last_event(device):
    early = post(device, script({"fail": "context_length_exceeded"}), stream=True)
    problem(early, 400, "context_length_exceeded")
    with open_stream(device, script("kept", {"fail": "backend_crashed"})) as reply:
        _, last = list(events(reply))[-1]
    assert last["type"] == "response.failed"
    assert (last["response"]["output_text"], last["response"]["error"]["status"]) == ("kept", 502)
    problem(post(device, script("lost", {"fail": "backend_crashed"})), 502, "backend_crashed")


def test_a_silent_stream_is_kept_alive(device):
    assert post(device, script({"sleep": 0.7}, "late"), stream=True).text.startswith(": keep-alive")


@pytest.mark.parametrize("steps", [({"sleep": 200},), ("a", {"sleep": 200})], ids=["queued", "mid"])
def test_a_client_that_leaves_stops_the_work(scripted, device, steps):
    with open_stream(device, script(*steps)):
        assert backend_status(scripted)["running"] == 1
    wait_until(lambda: backend_status(scripted)["running"] == 0)


def test_several_choices_get_a_seed_each_and_count_the_prompt_once(device):
    response = respond(device, SHOW, n=3, seed=7)
    choices = [response, *response["alternatives"]]
    assert [json.loads(choice["output_text"])["seed"] for choice in choices] == [7, 8, 9]
    assert (response["usage"]["input_tokens"], response["usage"]["output_tokens"]) == (10, 3)


def test_a_conversation_continues_and_branches(device):
    root = respond(device, "one", instructions="not inherited")
    left = respond(device, "left", previous_response_id=root["id"])
    right = respond(device, "right", previous_response_id=root["id"])
    for branch, word in ((left, "left"), (right, "right")):
        shown = respond(device, SHOW, previous_response_id=branch["id"])
        assert history(shown) == ["one", "one", word, word]
        assert "not inherited" not in shown["output_text"]
    assert device.get(f"{API}/responses/{left['id']}/request").json()["input"] == "left"


def test_a_deleted_turn_is_never_passed_over_in_silence(scripted, device):
    first = respond(device, "one")
    second = respond(device, "two", previous_response_id=first["id"])
    assert device.delete(f"{API}/responses/{first['id']}").status_code == 204
    assert first["id"] in backend_status(scripted)["forgotten"]
    problem(device.get(f"{API}/responses/{first['id']}"), 404, "not_found")
    refusal = post(device, "three", previous_response_id=second["id"])
    assert first["id"] in problem(refusal, 409, "history_incomplete")
    assert device.get(f"{API}/responses/{second['id']}").status_code == 200


def test_a_response_is_its_devices_alone(scripted, device):
    response_id = respond(device, "private")["id"]
    for other in (scripted.device(admin=True), scripted.owner()):
        problem(other.get(f"{API}/responses/{response_id}"), 404, "not_found")
        problem(other.delete(f"{API}/responses/{response_id}"), 404, "not_found")
        problem(post(other, "x", previous_response_id=response_id), 404, "not_found")
    assert device.get(f"{API}/responses/{response_id}").status_code == 200


def test_store_false_keeps_nothing_and_bars_the_disk_cache(device):
    response = respond(device, SHOW, store=False)
    assert json.loads(response["output_text"])["disk_cache"] is False
    problem(device.get(f"{API}/responses/{response['id']}"), 404, "not_found")


@pytest.mark.parametrize("name", ["SCRIPTED", "scripted:latest", " Scripted:Latest"])
def test_a_model_is_found_however_it_is_typed(device, name):
    assert respond(device, "hi", model=name)["model"] == MODEL


@pytest.mark.parametrize(
    ("model", "fields", "param"),
    [
        (
            "plain",
            {"input": [{"role": "user", "content": [{"type": "image", "data": "AA=="}]}]},
            "input",
        ),
        ("plain", {"suffix": "x"}, "suffix"),
        ("plain", {"tools": [{"name": "f"}]}, "tools"),
        ("plain", {"format": {"type": "json"}}, "format"),
        ("embedder", {}, "model"),
    ],
)
def test_what_a_model_cannot_do_is_refused_by_name(device, model, fields, param):
    reply = post(device, "x", model=model, **fields)
    problem(reply, 400, "unsupported")
    assert reply.json()["param"] == param


def test_the_owners_defaults_aliases_and_limits_hold(tmp_path):
    config = """
        limits = {requests_per_device = 1, storage_per_device = 3000}
        [models.Scripted]
        aliases = ["gpt-4o"]
        truncation = "auto"
        sampling = {temperature = 0.25, top_k = 5}
    """
    with Service(tmp_path, scripted=True, config=config) as service:
        device = service.device()
        seen = json.loads(respond(device, SHOW, model="GPT-4o", top_k=9)["output_text"])
        assert (seen["temperature"], seen["top_k"], seen["truncation"]) == (0.25, 9, "auto")
        assert device.get(f"{API}/models/gpt-4o").json()["aliases"] == ["gpt-4o"]
        assert "gpt-4o:latest" in device.get("/api/tags").text

        large = respond(device, "x" * 3000)
        assert "storage_per_device" in problem(post(device, "x"), 429, "quota_exceeded")
        respond(device, "x", store=False)
        device.delete(f"{API}/responses/{large['id']}")
        respond(device, "x")

        with open_stream(device, script("a", {"sleep": 200})) as held:
            refusal = post(device, "x")
            assert "requests_per_device" in problem(refusal, 429, "rate_limited")
            assert refusal.headers["Retry-After"]
            respond(service.device(), "another device is not held up")
            service.stop()
            assert list(events(held))[-1][1]["response"]["error"]["code"] == "shutting_down"
