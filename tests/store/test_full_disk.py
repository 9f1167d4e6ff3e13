import subprocess
from contextlib import suppress

import pytest

from tests.support.lmsp import API, follow, problem, respond, submit, task
from tests.support.needs import require
from tests.support.scripted import MODEL, counted, script
from tests.support.service import Service, text_in, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def service(tmp_path):
    service = Service(tmp_path, scripted=True)
    service.state_dir.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "small", service.state_dir]
    require(subprocess.run(mount).returncode == 0, "root, to mount a small disk")
    try:
        with service:
            yield service
    finally:
        subprocess.run(["umount", "--lazy", service.state_dir], check=True)


def fill(service):
    filler = service.state_dir / "filler"
    with suppress(OSError), filler.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return filler


def test_a_full_disk_loses_nothing_and_does_not_stop_a_revocation(service):
    device, token = service.device(), service.token()
    stolen = service.http(token)
    stolen_id = stolen.get(f"{API}/devices/self").json()["id"]
    stored = respond(device, "stored")
    task_id = submit(device, script({"count": 200}, pause=0.01))
    follow(device, task_id, most=5)
    filler = fill(service)

    assert wait_until(lambda: task(device, task_id)["error"])["code"] == "disk_full"
    request = {"model": MODEL, "input": "x"}
    assert "Free some" in problem(device.post(f"{API}/responses", json=request), 507, "disk_full")
    refusal = device.post(f"{API}/tasks", json={"kind": "response", "request": request})
    problem(refusal, 507, "disk_full")
    assert respond(device, "still answers", store=False)["output_text"] == "still answers"

    assert service.owner().delete(f"{API}/devices/{stolen_id}").status_code == 204
    problem(stolen.get(f"{API}/models"), 401, "invalid_token")
    service.kill()
    service.start()
    problem(stolen.get(f"{API}/models"), 401, "invalid_token")
    assert device.get(f"{API}/responses/{stored['id']}").json() == stored

    filler.unlink()
    assert text_in(follow(device, task_id)) == counted(200)
    service.stop()
    service.start()
    wait_until(lambda: not list(service.state_dir.glob("revoked-*")))
    problem(stolen.get(f"{API}/models"), 401, "invalid_token")
