"""Clients that leave, revocations and faults, placed at awaits that no HTTP client can aim at."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing, suppress

import pytest

from appliance.backends.contract import Batch
from appliance.config import Settings
from appliance.core import Core, errands, feed
from appliance.core.devices import OWNER
from appliance.protocol.errors import Problem
from appliance.protocol.requests import EmbeddingRequest, ResponseRequest
from appliance.protocol.tasks import ResponseTaskRequest, response_id_of
from appliance.store import maintenance, open_store
from tests.support.scripted import MODEL, ScriptedBackend, script

ENDLESS = script("kept", {"sleep": 200})


@pytest.fixture
def settings(tmp_path):
    limits = {"requests_per_device": 3, "request_memory": 10**6, "body": 10**6}
    return Settings(state_dir=tmp_path / "state", key_file=tmp_path / "key", limits=limits)


@pytest.fixture
def backend():
    return ScriptedBackend()


@asynccontextmanager
async def started(settings, backend):
    async with open_store(settings) as store:
        core = Core(settings, store, {"scripted": backend}, backend)
        async with core.running(lambda _: None):
            yield core


@pytest.fixture
async def core(settings, backend):
    async with started(settings, backend) as core:
        yield core


def ask(text, **fields):
    return ResponseRequest(model=MODEL, input=text, **fields)


async def submit(core, text, device=OWNER, **fields):
    return (await core.tasks.submit(device, ResponseTaskRequest(request=ask(text, **fields)))).id


async def speaking(core):
    """A task that has said something and goes on."""
    task_id = await submit(core, ENDLESS)
    async for events in core.tasks.follow(OWNER, task_id, after=1):
        if events:
            break
    return task_id


async def last_event(core, task_id, after=0):
    batches = core.tasks.follow(OWNER, task_id, after)
    return [event async for batch in batches for event in batch][-1]


async def leave(call):
    """Be a client that leaves at the call's first await."""
    client = asyncio.create_task(call)
    await asyncio.sleep(0)
    client.cancel()
    with suppress(asyncio.CancelledError):
        await client
    await errands.all_ended()


async def refusal(call):
    with pytest.raises(Problem) as caught:
        await call
    return caught.value


def sql(settings, statement):
    with closing(sqlite3.connect(settings.state_dir / "store.db")) as connection, connection:
        return connection.execute(statement).fetchall()


@pytest.mark.parametrize("what", ["task", "response"])
async def test_a_deletion_is_carried_through_when_its_client_leaves(core, settings, backend, what):
    task_id = await speaking(core)
    response_id = response_id_of(task_id)
    if what == "task":
        await leave(core.tasks.delete(OWNER, task_id))
    else:
        await leave(core.responses.delete(OWNER, response_id))
    assert sql(settings, "SELECT id FROM tasks") == []
    assert backend.status()["forgotten"] == [response_id]


async def test_a_task_that_could_not_be_deleted_carries_on(core, monkeypatch):
    async def no_room(*_):
        raise Problem("disk_full", "No room.")

    task_id = await speaking(core)
    monkeypatch.setattr(core.store.tasks, "delete", no_room)
    assert (await refusal(core.tasks.delete(OWNER, task_id))).code == "disk_full"
    assert (await core.tasks.cancel(OWNER, task_id)).result.output_text == "kept"


async def test_only_a_responses_own_id_deletes_anything(core):
    task_id = await submit(core, "stays")
    await last_event(core, task_id)
    for near in (task_id, task_id.removeprefix("task_")):
        assert (await refusal(core.responses.delete(OWNER, near))).code == "not_found"
    assert (await core.tasks.get(OWNER, task_id)).status == "completed"


async def test_a_cancellation_that_a_stop_overtakes_is_not_reported_as_done(core):
    task_id = await speaking(core)
    core.stop()
    assert (await refusal(core.tasks.cancel(OWNER, task_id))).code == "shutting_down"


async def test_a_client_that_leaves_while_pairing_leaves_no_hidden_device(core):
    await leave(core.pairing.redeem(core.pairing.issue("admin", None).text, "phone", "peer"))
    await core.store.secrets.put("after", b"the pairing's write")
    assert [record.device for record in await core.store.devices.all()] == core.devices.all()


async def test_a_task_submitted_during_a_revocation_is_not_stored(core, settings, monkeypatch):
    device, _ = await core.pairing.add_without_code("phone", "user", by=OWNER.id)
    resolve = core.catalog.resolve

    async def revoke_meanwhile(name):
        await core.revoke(device.id, by=OWNER)
        return await resolve(name)

    monkeypatch.setattr(core.catalog, "resolve", revoke_meanwhile)
    assert (await refusal(submit(core, "private", device))).code == "invalid_token"
    assert sql(settings, "SELECT id FROM tasks") == []


async def test_a_revocation_that_a_kill_cut_short_is_finished_caches_and_all(settings, backend):
    async with started(settings, backend) as core:
        device, _ = await core.pairing.add_without_code("phone", "user", by=OWNER.id)
        await submit(core, ENDLESS, device)
    (settings.state_dir / f"revoked-{device.id}").touch()
    async with started(settings, backend):
        while list(settings.state_dir.glob("revoked-*")):
            await asyncio.sleep(0.005)
    assert sql(settings, "SELECT id FROM tasks UNION SELECT id FROM devices") == []
    assert backend.status()["forgotten"] == [device.id]


@pytest.mark.parametrize("kind", ["task", "embedding"])
async def test_requests_that_come_together_keep_to_the_devices_limit(core, monkeypatch, kind):
    resolve, listed = core.catalog.resolve, asyncio.Event()

    async def slowly(name):
        await listed.wait()
        return await resolve(name)

    monkeypatch.setattr(core.catalog, "resolve", slowly)
    embedding = EmbeddingRequest(model="embedder", input="x")
    calls = [
        asyncio.create_task(
            submit(core, ENDLESS) if kind == "task" else core.responses.embed(OWNER, embedding)
        )
        for _ in range(4)
    ]
    (refused,), _ = await asyncio.wait(calls, timeout=20, return_when=asyncio.FIRST_COMPLETED)
    assert refused.exception().code == "rate_limited"
    listed.set()
    await asyncio.wait(calls)


async def test_a_stream_is_kept_alive_while_its_output_is_held_back(core, backend, monkeypatch):
    async def long_tool_call(job):
        while True:
            yield Batch(record=b"token")
            await asyncio.sleep(0)

    monkeypatch.setattr(feed, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(backend, "generate", long_tool_call)
    stream = core.responses.stream(OWNER, ask("x"))
    async with asyncio.timeout(20):
        while await anext(stream):
            pass
    await stream.aclose()


async def test_a_job_that_just_stops_is_not_taken_for_complete(core, backend, monkeypatch):
    async def cancelled_inside(job):
        yield Batch()
        raise asyncio.CancelledError

    monkeypatch.setattr(backend, "generate", cancelled_inside)
    assert (await refusal(core.responses.create(OWNER, ask("x")))).code == "internal_error"


async def test_a_fault_of_the_store_ends_a_task_and_a_stream(core, monkeypatch):
    async def broken(*_):
        raise ValueError

    monkeypatch.setattr(core.store.tasks, "append", broken)
    monkeypatch.setattr(core.store.turns, "add", broken)
    _, of_task = await asyncio.wait_for(last_event(core, await submit(core, "x")), 20)
    *_, of_stream = [
        event async for batch in core.responses.stream(OWNER, ask("x")) for event in batch
    ]
    assert of_task.response.error.code == of_stream.response.error.code == "internal_error"


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize(
    "harm",
    [
        "UPDATE tasks SET sealed = x'00' WHERE id = '{}'",
        "UPDATE journal SET sealed = x'00' WHERE task = '{}' AND entry = 0",
        "UPDATE journal SET sealed = x'00' WHERE task = '{}' AND entry = 1",
    ],
    ids=["task", "request", "progress"],
)
async def test_a_damaged_record_fails_its_task_and_nothing_else(settings, backend, harm, rotated):
    async with started(settings, backend) as core:
        await core.pairing.add_without_code("phone", "user", by=OWNER.id)
        harmed, sound = await speaking(core), await speaking(core)
    sql(settings, harm.format(harmed))
    sql(settings, "UPDATE devices SET sealed = x'00'")
    if rotated:
        maintenance.rotate_key(settings, None)
    async with started(settings, backend) as core:
        number, event = await asyncio.wait_for(last_event(core, harmed, after=2), 20)
        assert (number, event.response.error.code) == (3, "store_damaged")
        assert (await core.tasks.cancel(OWNER, sound)).result.output_text == "kept"
        sql(settings, harm.format(harmed))
        listed = {task.id: task.status for task in (await core.tasks.page(OWNER, None, 9)).data}
        assert listed == {harmed: "failed", sound: "cancelled"}
        if "entry = 1" in harm:
            # Before the first yield it is an HTTP status, which stops a client from asking again.
            assert (await refusal(anext(core.tasks.follow(OWNER, harmed)))).status == 500
        await core.tasks.delete(OWNER, harmed)


async def test_a_page_of_large_results_ends_early_and_misses_none(core):
    ids = []
    for _ in range(4):
        ids.append(await submit(core, "x" * 1_100_000))
        await last_event(core, ids[-1])
    first = await core.tasks.page(OWNER, None, 200)
    rest = await core.tasks.page(OWNER, first.next, 200)
    assert [len(first.data), rest.next] == [2, None]
    assert [task.id for task in first.data + rest.data] == ids[::-1]


async def test_earlier_turns_count_towards_the_limits_on_size_and_memory(core):
    first = await core.responses.create(OWNER, ask("x" * 300_000))
    second = await core.responses.create(OWNER, ask("x" * 300_000, previous_response_id=first.id))
    too_long = await refusal(core.responses.create(OWNER, ask("x", previous_response_id=second.id)))
    assert (too_long.code, too_long.param) == ("too_large", "previous_response_id")

    hog = await submit(core, ENDLESS, instructions="x" * 10**6)
    follow_up = ask("x", previous_response_id=first.id)
    assert "request_memory" in (await refusal(core.responses.create(OWNER, follow_up))).detail
    assert (await core.responses.create(OWNER, ask("small"))).output_text == "small"
    await core.tasks.cancel(OWNER, hog)
    assert (await core.responses.create(OWNER, follow_up)).output_text == "x"
