import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from appliance.config import Settings
from appliance.core import pairing
from appliance.core.devices import Devices
from appliance.protocol.errors import Problem
from appliance.store import open_store
from tests.support.lmsp import API, follow, open_events, open_stream, problem, respond, submit
from tests.support.scripted import script
from tests.support.service import Service, events, wait_until


def pair(service, code, name="phone"):
    return service.http().post(f"{API}/pair", json={"code": code, "device_name": name})


def new_code(client, **fields):
    return client.post(f"{API}/pairing-codes", json=fields).json()["code"]


def test_the_life_of_the_first_code(tmp_path):
    with Service(tmp_path, scripted=True) as service:
        code = service.pairing_code()
        assert re.fullmatch(r"[0-9A-HJKMNP-TV-Z]{5}-[0-9A-HJKMNP-TV-Z]{5}", code)
        paired = pair(service, code.lower().replace("-", " "))
        assert paired.status_code == 201
        token, device = paired.json()["token"], paired.json()["device"]
        assert (device["name"], device["role"]) == ("phone", "admin")
        assert re.fullmatch(r"lmsp_[\w-]{43}", token)
        assert "lmsp pair" in problem(pair(service, code), 401, "invalid_code")

        # With its last device gone the box shows a code again, which dies with the next device.
        assert service.http(token).delete(f"{API}/devices/self").status_code == 204
        wait_until(lambda: service.pairing_code() != code)
        second = service.pairing_code()
        kept = service.token()
        problem(pair(service, second), 401, "invalid_code")

        service.stop()
        service.start()
        assert service.log.count("Pairing code") == 2
        assert service.http(kept).get(f"{API}/models").status_code == 200
        problem(service.http(token).get(f"{API}/models"), 401, "invalid_token")
        description = service.http().get("/.well-known/lmsp.json").json()
        assert description["service"]["id"] == paired.json()["service_id"]
        assert token not in service.log

        code = new_code(service.owner())
        guesses = [pair(service, "00000-00000") for _ in range(12)]
        problem(guesses[-1], 429, "rate_limited")
        assert int(guesses[-1].headers["Retry-After"]) >= 1
        problem(pair(service, code), 429, "rate_limited")


def test_a_code_admits_one_device_even_in_a_race(scripted):
    code = new_code(scripted.owner())
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda _: pair(scripted, code), range(3)))
    assert sorted(reply.status_code for reply in replies) == [201, 401, 401]
    assert [r.json()["device"]["role"] for r in replies if r.status_code == 201] == ["user"]


def test_a_revoked_admins_codes_die_with_it(scripted):
    admin = scripted.device(admin=True)
    code = new_code(admin, role="admin")
    admin.delete(f"{API}/devices/self")
    problem(pair(scripted, code), 401, "invalid_code")


@pytest.mark.parametrize(
    "call",
    [
        "POST /pairing-codes",
        "GET /devices",
        "POST /devices",
        "DELETE /devices/dev_X",
        "POST /models/plain/load",
        "POST /models/plain/unload",
        "DELETE /models/plain",
        "GET /status",
        "POST /backup",
    ],
)
def test_a_user_cannot_run_the_box(scripted, call):
    method, path = call.split()
    problem(scripted.device().request(method, API + path), 403, "admin_required")


def test_revoking_ends_streams_and_tasks_at_once(scripted):
    device = scripted.device()
    device_id = device.get(f"{API}/devices/self").json()["id"]
    endless = script("a", {"sleep": 200}, "b")
    task_id = submit(device, endless)
    follow(device, task_id, most=2)
    with open_stream(device, endless) as plain, open_events(device, task_id, 2) as follower:
        assert scripted.owner().delete(f"{API}/devices/{device_id}").status_code == 204
        _, last = list(events(plain))[-1]
        assert list(events(follower)) == []
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "invalid_token")
    status = scripted.owner().get(f"{API}/status").json()["backends"]["scripted"]
    assert device_id in status["forgotten"]
    assert f"AUDIT revoked device={device_id}" in scripted.log
    assert respond(scripted.device(), "others go on")["output_text"] == "others go on"


@pytest.fixture
async def codes(tmp_path):
    settings = Settings(state_dir=tmp_path / "state", key_file=tmp_path / "key")
    async with open_store(settings) as store:
        yield pairing.Pairing(Devices(store.devices))


async def test_a_code_expires(codes, monkeypatch):
    code = codes.issue("user", "dev_X")
    later = pairing.now() + timedelta(minutes=10, seconds=1)
    monkeypatch.setattr(pairing, "now", lambda: later)
    with pytest.raises(Problem, match="older than ten minutes"):
        await codes.redeem(code.text, "late", "peer")


async def test_wrong_guesses_neither_cancel_a_code_nor_stop_another_peer(codes):
    code = codes.issue("user", "dev_X")
    guesses = [codes.redeem("00000-00000", "x", "guesser") for _ in range(100)]
    refusals = [error.code for error in await asyncio.gather(*guesses, return_exceptions=True)]
    assert refusals.count("invalid_code") == 10
    device, _ = await codes.redeem(code.text, "phone", "owner")
    assert device.name == "phone"


async def test_the_log_gets_a_new_code_before_the_last_one_dies(codes, monkeypatch):
    monkeypatch.setattr(pairing, "_OVERLAP", pairing.LIFETIME - timedelta(milliseconds=5))
    shown = asyncio.Queue()
    keeper = asyncio.create_task(codes.keep_first_code(shown.put_nowait))
    first, second = await shown.get(), await shown.get()
    keeper.cancel()
    assert first.text != second.text
    device, _ = await codes.redeem(first.text, "phone", "peer")
    assert device.role == "admin"
