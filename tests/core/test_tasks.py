from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.lmsp import (
    API,
    backend_status,
    ended,
    follow,
    open_events,
    problem,
    respond,
    submit,
    task,
)
from tests.support.scripted import MODEL, counted, script
from tests.support.service import Service, text_in, wait_until


@pytest.fixture
def device(scripted):
    return scripted.device()


def test_every_follower_sees_the_same_events_from_wherever_it_joins(device):
    task_id = submit(device, script({"count": 40}, pause=0.005))
    with ThreadPoolExecutor(4) as pool:
        whole, *others = pool.map(lambda after: follow(device, task_id, after), (0, 0, 7, 41))
    assert [number for number, _ in whole] == list(range(1, 43))
    assert others == [whole, whole[7:], whole[41:]]
    assert all(follow(device, task_id, after) == whole[after:] for after in (0, 1, 20, 42, 99))
    assert "id: 42\n" in device.get(f"{API}/tasks/{task_id}/events?after=41").text
    result = task(device, task_id)["result"]
    assert result == whole[-1][1]["response"]
    assert result["output_text"] == text_in(whole) == counted(40)
    respond(device, "goes on", previous_response_id=result["id"])


def test_a_follower_that_reads_nothing_does_not_hold_the_task_up(device):
    task_id = submit(device, script(*["x" * 50_000] * 100))
    with open_events(device, task_id):
        assert ended(device, task_id)["status"] == "completed"


def test_a_cancelled_task_keeps_what_it_had(scripted, device):
    task_id = submit(device, script("kept", {"sleep": 200}))
    follow(device, task_id, most=2)
    assert device.get(f"{API}/responses/resp_{task_id[5:]}").json()["status"] == "running"
    cancelled = device.post(f"{API}/tasks/{task_id}/cancel").json()
    assert (cancelled["status"], cancelled["result"]["output_text"]) == ("cancelled", "kept")
    assert [event["type"] for _, event in follow(device, task_id, 2)] == ["response.cancelled"]
    assert device.post(f"{API}/tasks/{task_id}/cancel").json() == cancelled
    assert backend_status(scripted)["running"] == 0


def test_an_idempotency_key_gives_one_task(scripted, device):
    def post(client, text):
        body = {"kind": "response", "request": {"model": MODEL, "input": text}}
        return client.post(f"{API}/tasks", json=body, headers={"Idempotency-Key": "k"})

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: post(device, "once"), range(4)))
    (task_id,) = {reply.json()["id"] for reply in replies}
    assert device.get(replies[0].headers["Location"]).json()["id"] == task_id
    assert len(device.get(f"{API}/tasks").json()["data"]) == 1
    problem(post(device, "another"), 409, "idempotency_conflict")
    assert post(scripted.device(), "once").json()["id"] != task_id


def test_tasks_are_paged_private_and_erasable(scripted, device):
    ids = [submit(device, "x") for _ in range(3)]
    first = device.get(f"{API}/tasks?limit=2").json()
    rest = device.get(f"{API}/tasks?limit=2&after={first['next']}").json()
    assert [entry["id"] for entry in first["data"] + rest["data"]] == ids[::-1]
    assert rest["next"] is None

    running = submit(device, script("a", {"sleep": 200}))
    other = scripted.device(admin=True)
    assert other.get(f"{API}/tasks").json()["data"] == []
    for method, tail in (("GET", ""), ("DELETE", ""), ("POST", "/cancel"), ("GET", "/events")):
        for task_id in (ids[0], running):
            problem(other.request(method, f"{API}/tasks/{task_id}{tail}"), 404, "not_found")

    assert device.delete(f"{API}/tasks/{running}").status_code == 204
    assert backend_status(scripted)["running"] == 0
    device.delete(f"{API}/responses/{ended(device, ids[0])['result']['id']}")
    for task_id in (running, ids[0]):
        problem(device.get(f"{API}/tasks/{task_id}/events"), 404, "not_found")


def test_a_task_that_cannot_work_is_refused_not_accepted(device):
    body = {"kind": "response", "request": {"model": "absent", "input": "x"}}
    assert "lmsp pull" in problem(device.post(f"{API}/tasks", json=body), 404, "model_not_found")


def test_a_task_waits_for_a_backend_that_is_away(device):
    task_id = submit(device, script({"fail": "backend_unavailable"}))
    assert wait_until(lambda: task(device, task_id)["error"])["code"] == "backend_unavailable"
    assert task(device, task_id)["status"] == "queued"
    assert device.post(f"{API}/tasks/{task_id}/cancel").json()["status"] == "cancelled"


def test_a_task_that_crashes_the_worker_fails_alone(scripted, device):
    crashes = backend_status(scripted)["crashes"]
    innocent = [submit(device, script({"count": 60}, pause=0.01)) for _ in range(2)]
    guilty = ended(device, submit(device, script("kept", {"crash": True})))
    assert (guilty["status"], guilty["result"]["output_text"]) == ("failed", "kept")
    assert "runs alone" in guilty["error"]["detail"]
    for task_id in innocent:
        assert text_in(follow(device, task_id)) == counted(60)
        assert task(device, task_id)["status"] == "completed"
    assert backend_status(scripted)["crashes"] - crashes == 4


def test_a_pull_is_an_admins_task(scripted, device):
    def pull(client, name):
        return client.post(f"{API}/tasks", json={"kind": "pull", "request": {"model": name}})

    problem(pull(device, "a/b"), 403, "admin_required")
    admin = scripted.device(admin=True)
    problem(pull(admin, "nonsense"), 400, "invalid_model_name")
    seen = [event for _, event in follow(admin, pull(admin, "a/fetched").json()["id"])]
    assert (seen[-2]["completed"], seen[-1]["type"]) == (1000, "pull.completed")
    assert admin.get(f"{API}/models/a/fetched").json()["id"] == seen[-1]["model"]["id"]
    assert admin.delete(f"{API}/models/a/fetched").status_code == 204
    failed = ended(admin, pull(admin, "a/missing").json()["id"])
    assert (failed["status"], failed["error"]["code"]) == ("failed", "model_not_found")


def test_a_task_carries_on_after_a_kill_and_after_a_stop(tmp_path):
    config = 'pull = ["a/fetched"]\npreload = ["a/fetched"]'
    with Service(tmp_path, scripted=True, config=config) as service:
        device = service.device()
        task_id = submit(device, script({"count": 100}, pause=0.01), n=2)
        seen = []
        for end in (service.kill, service.stop):
            seen += follow(device, task_id, len(seen), most=10)
            end()
            service.start()
        seen += follow(device, task_id, len(seen))
        assert seen == follow(device, task_id)
        assert [number for number, _ in seen] == list(range(1, 203))
        for choice in (0, 1):
            assert text_in(e for e in seen if e[1].get("choice") == choice) == counted(100)
        wait_until(lambda: device.get(f"{API}/models/fetched").json().get("state") == "loaded")
