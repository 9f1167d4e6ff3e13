import asyncio
import random
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from appliance.protocol.errors import Fatal, Problem
from appliance.store import open_store
from appliance.store.retention import erase_expired
from tests.support.stores import size, snapshot, turn

DAY = 24 * 3600


def tamper(settings, statement):
    with closing(sqlite3.connect(settings.state_dir / "store.db")) as connection, connection:
        connection.execute(statement)


def travel(monkeypatch, days):
    then = time.time() + days * DAY
    monkeypatch.setattr(time, "time", lambda: then)


async def refusal(settings):
    with pytest.raises(Fatal) as caught:
        async with open_store(settings):
            pass
    return str(caught.value)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda s: s.key_file.unlink(), "is missing"),
        (lambda s: s.key_file.write_text("x" * 64), "is not the key"),
        (lambda s: s.key_file.write_text(""), "shorter than"),
        (lambda s: tamper(s, "PRAGMA user_version = 2"), "has format 2"),
        (lambda s: (s.state_dir / "store.db").write_text("not a database" * 99), "lmsp restore"),
    ],
)
async def test_a_store_that_cannot_be_opened_is_refused_untouched(
    settings, tmp_path, harm, message
):
    async with open_store(settings):
        pass
    harm(settings)
    before = snapshot(tmp_path)
    assert message in await refusal(settings)
    assert snapshot(tmp_path) == before


async def test_a_key_still_opens_after_an_editor_saved_it(settings):
    async with open_store(settings) as store:
        service_id = store.service_id
    assert settings.key_file.stat().st_mode & 0o077 == 0
    settings.key_file.write_bytes(
        b"\xef\xbb\xbf" + settings.key_file.read_bytes().strip() + b"\r\n"
    )
    async with open_store(settings) as store:
        assert store.service_id == service_id


async def test_a_store_has_one_writer(settings):
    async with open_store(settings):
        assert "Stop it first" in await refusal(settings)


async def test_a_key_is_not_created_inside_the_state(settings):
    settings.key_file = settings.state_dir / "key"
    assert "inside state_dir" in await refusal(settings)
    assert not settings.state_dir.exists()


async def test_a_key_is_not_created_where_it_would_vanish(settings, monkeypatch):
    class Mount:
        def __init__(self, mountpoint, fstype):
            self.mountpoint, self.fstype = str(mountpoint), fstype

    mounts = [Mount(settings.state_dir, "ext4"), Mount(settings.key_file.parent, "tmpfs")]
    monkeypatch.setattr("psutil.disk_partitions", lambda **_: mounts)
    assert "would vanish" in await refusal(settings)
    assert not settings.key_file.exists()


@pytest.mark.parametrize(
    "move",
    [
        "UPDATE turns SET sealed = (SELECT sealed FROM turns WHERE parent IS NULL)",
        "UPDATE turns SET parent = NULL",
        "UPDATE turns SET owner = 'thief'",
    ],
)
async def test_a_record_that_was_moved_does_not_decrypt(settings, move):
    first = turn("one")
    second = turn("two", first.response.id)
    async with open_store(settings) as store:
        await store.turns.add("dev", first)
        await store.turns.add("dev", second)
    tamper(settings, move)
    async with open_store(settings) as store:
        with pytest.raises(Problem, match="damaged"):
            await store.turns.get("thief" if "thief" in move else "dev", second.response.id)


async def test_a_long_conversation_costs_linear_storage_and_expiry_frees_it(settings, monkeypatch):
    async with open_store(settings) as store:
        sizes, parent = [size(settings.state_dir)], None
        for _ in range(2):
            turns = []
            for _ in range(500):
                turns.append(turn("word " * 40, parent))
                parent = turns[-1].response.id
            await asyncio.gather(*(store.turns.add("dev", each) for each in turns))
            await store.database.compact()
            sizes.append(size(settings.state_dir))
        assert len((await store.turns.history("dev", parent))[0]) == 2000
        assert sizes[2] - sizes[1] < 1.1 * (sizes[1] - sizes[0])

        travel(monkeypatch, 31)
        assert await store.turns.get("dev", parent) is None
        await erase_expired(store.database)
        await store.database.compact()
        assert size(settings.state_dir) <= sizes[0] + 4096
        assert await store.devices.stored_bytes("dev") == 0


@pytest.mark.parametrize("seed", range(4))
async def test_conversations_behave_like_a_plain_model_of_them(settings, monkeypatch, seed):
    """Under random adding, deleting and ageing, a history is either whole or refused."""
    chance = random.Random(seed)
    live, parents, texts, day = {}, {}, {}, 0

    def chain(turn_id):
        return [*chain(parents[turn_id]), turn_id] if turn_id else []

    async with open_store(settings) as store:
        for step in range(60):
            chosen = chance.choice([None, *parents])
            whole = all(live.get(each, -1) >= day for each in chain(chosen))
            if chosen and whole:
                items, _ = await store.turns.history("dev", chosen)
                assert [item.content for item in items[::2]] == [texts[t] for t in chain(chosen)]
            elif chosen:
                with pytest.raises(Problem):
                    await store.turns.history("dev", chosen)
            action = chance.random()
            if action < 0.7 and whole:
                new = turn(f"text {step}", chosen)
                await store.turns.add("dev", new)
                parents[new.response.id], texts[new.response.id] = chosen, f"text {step}"
                live |= dict.fromkeys(chain(new.response.id), day + 30)
            elif action < 0.8 and chosen:
                await store.turns.delete("dev", chosen)
                live.pop(chosen, None)
            else:
                day += 7
                travel(monkeypatch, 7)
                await erase_expired(store.database)


async def test_one_failed_write_does_not_undo_those_committed_with_it(settings):
    twice, other = turn("twice"), turn("other")
    async with open_store(settings) as store:
        adds = (store.turns.add("dev", each) for each in (twice, twice, other))
        outcomes = await asyncio.gather(*adds, return_exceptions=True)
        assert [type(outcome) for outcome in outcomes] == [
            type(None),
            sqlite3.IntegrityError,
            type(None),
        ]
        assert await store.turns.get("dev", other.response.id) == other


async def test_a_long_read_holds_up_no_other(settings):
    stored, released = turn("one"), threading.Event()
    async with open_store(settings) as store:
        await store.turns.add("dev", stored)
        long_read = asyncio.ensure_future(store.database.read(lambda _: released.wait(20)))
        await asyncio.sleep(0)
        assert await store.turns.get("dev", stored.response.id) == stored
        released.set()
        assert await long_read


async def test_erasing_a_device_needs_little_room_beside_what_it_stored(settings):
    async with open_store(settings) as store:
        await asyncio.gather(*(store.turns.add("dev", turn("x" * 8000)) for _ in range(1200)))
        await store.database.compact()
        stored = await store.devices.stored_bytes("dev")
        await store.devices.remove("dev")
        assert (settings.state_dir / "store.db-wal").stat().st_size < stored / 2
        await store.database.compact()
        assert size(settings.state_dir) < stored / 50
