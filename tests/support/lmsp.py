"""Short forms of LMSP calls, on a client from `Service`."""

from tests.support.scripted import MODEL
from tests.support.service import events, wait_until

API = "/lmsp/v1"


def respond(client, text, model=MODEL, **fields):
    reply = client.post(f"{API}/responses", json={"model": model, "input": text, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()


def open_stream(client, text, model=MODEL, **fields):
    request = {"model": model, "input": text, "stream": True, **fields}
    return client.stream("POST", f"{API}/responses", json=request)


def submit(client, text, model=MODEL, **fields):
    """Returns the task's id."""
    request = {"model": model, "input": text, **fields}
    reply = client.post(f"{API}/tasks", json={"kind": "response", "request": request})
    assert reply.status_code == 202, reply.text
    return reply.json()["id"]


def open_events(client, task_id, after=0):
    return client.stream(
        "GET", f"{API}/tasks/{task_id}/events", headers={"Last-Event-ID": str(after)}
    )


def follow(client, task_id, after=0, most=None):
    """The events after `after`: to the end of the stream, or only the first `most`."""
    with open_events(client, task_id, after) as reply:
        assert reply.status_code == 200, reply.read()
        seen = []
        for event in events(reply):
            seen.append(event)
            if len(seen) == most:
                break
        return seen


def task(client, task_id):
    return client.get(f"{API}/tasks/{task_id}").json()


def ended(client, task_id):
    def result():
        found = task(client, task_id)
        return found["status"] not in {"queued", "running"} and found

    return wait_until(result, "the task to end")


def problem(reply, status, code):
    """Check an LMSP error, and return its detail."""
    assert reply.headers["Content-Type"] == "application/problem+json", reply.text
    body = reply.json()
    assert (reply.status_code, body["status"], body["code"]) == (status, status, code), body
    return body["detail"]


def backend_status(service):
    with service.owner() as owner:
        (status,) = owner.get(f"{API}/status").json()["backends"].values()
    return status
