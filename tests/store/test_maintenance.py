import asyncio
import io
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest
import typer

from appliance.cli import maintenance as commands
from appliance.config import Settings
from appliance.protocol.errors import Fatal, Problem
from appliance.store import maintenance, open_store, preflight
from appliance.store.cipher import Cipher
from tests.support.lmsp import API, follow, problem, respond, submit
from tests.support.scripted import counted, script
from tests.support.service import Service, text_in
from tests.support.stores import snapshot, turn

PASSPHRASE = "correct horse"


@pytest.fixture
def quick_passphrases(monkeypatch):
    monkeypatch.setattr(Cipher, "from_passphrase", lambda phrase, salt: Cipher.from_secret(phrase))


def fill(settings, text):
    async def run():
        async with open_store(settings) as store:
            await store.secrets.put("note", text.encode())
            for _ in range(3):
                await store.turns.add("dev", turn(text * 100_000))

    asyncio.run(run())
    return b"".join(maintenance.backup(settings, preflight(settings), PASSPHRASE))


def note(settings):
    async def run():
        async with open_store(settings) as store:
            return (await store.secrets.get("note")).decode()

    return asyncio.run(run())


def killed_at(step, action):
    """Run `action` in a child that dies before its nth use of a file. False if it got through."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in {0, 9}
        return status == 9
    steps = count()
    watched = {"open", "os.rename", "os.remove", "os.utime", "sqlite3.connect", "shutil.rmtree"}
    sys.addaudithook(lambda event, _: event in watched and next(steps) == step and os._exit(9))
    try:
        action()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("command", ["rotate", "restore"])
def test_a_kill_at_any_point_leaves_a_store_that_opens(
    settings, tmp_path, quick_passphrases, command
):
    saved = fill(settings, "old")
    fill(settings, "new")
    found = set()
    for step in count():
        copy = Settings(state_dir=tmp_path / "copy/state", key_file=tmp_path / "copy/key/store.key")
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        shutil.copytree(settings.state_dir, copy.state_dir)
        shutil.copytree(settings.key_file.parent, copy.key_file.parent)
        actions = {
            "rotate": lambda copy=copy: maintenance.rotate_key(copy, None),
            "restore": lambda copy=copy: maintenance.restore(
                copy, io.BytesIO(saved), PASSPHRASE, replace=True
            ),
        }
        killed = killed_at(step, actions[command])
        found.add((note(copy), copy.key_file.read_text() == settings.key_file.read_text()))
        assert not list(copy.state_dir.glob("*.draft"))
        if not killed:
            break
    after = ("new", False) if command == "rotate" else ("old", True)
    assert found == {("new", True), after}


def test_a_bad_backup_changes_nothing(settings, tmp_path, quick_passphrases):
    saved = fill(settings, "long text")
    before = snapshot(tmp_path)
    for content, passphrase, replace, message in (
        (saved, "another passphrase", True, "passphrase is wrong"),
        (saved[:-33], PASSPHRASE, True, "cut short"),
        (saved[:-99] + b"x" + saved[-98:], PASSPHRASE, True, "damaged"),
        (saved.replace(b"backup 1", b"backup 2", 1), PASSPHRASE, True, "newer release"),
        (b"", PASSPHRASE, True, "not a backup"),
        (saved, PASSPHRASE, False, "--replace"),
    ):
        with pytest.raises(Fatal, match=message):
            maintenance.restore(settings, io.BytesIO(content), passphrase, replace=replace)
        assert snapshot(tmp_path) == before


def test_a_key_that_the_owner_brings_can_take_over(settings, tmp_path):
    fill(settings, "kept")
    secret = tmp_path / "secret"
    secret.write_text("s" * 40)
    maintenance.rotate_key(settings, secret)
    with pytest.raises(Fatal, match="is not the key"):
        note(settings)
    settings.key_file = secret
    assert note(settings) == "kept"


@pytest.mark.parametrize("place", ["link", "mount", "tmpfs"])
def test_a_key_is_not_rotated_where_the_new_one_would_not_stay(
    settings, tmp_path, monkeypatch, quick_passphrases, place
):
    fill(settings, "kept")
    key = settings.key_file
    mounts = {settings.state_dir: "ext4", key.parent: "tmpfs" if place == "tmpfs" else "ext4"}
    if place == "link":
        key.symlink_to(key.rename(tmp_path / "elsewhere"))
    elif place == "mount":
        mounts[key] = "ext4"
    listed = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda **_: listed)
    before = snapshot(tmp_path)
    with pytest.raises(Fatal, match="Podman secret"):
        maintenance.rotate_key(settings, None)
    assert snapshot(tmp_path) == before


def test_a_damaged_record_does_not_stop_a_backup(settings, quick_passphrases, caplog):
    fill(settings, "kept")
    with closing(sqlite3.connect(settings.state_dir / "store.db")) as connection, connection:
        connection.execute("INSERT INTO devices VALUES ('dev_X', x'00')")
    saved = b"".join(maintenance.backup(settings, preflight(settings), PASSPHRASE))
    assert "dev_X is damaged" in caplog.text
    assert maintenance.restore(settings, io.BytesIO(saved), PASSPHRASE, replace=True) == []
    assert note(settings) == "kept"


def test_a_new_store_takes_nothing_from_the_log_of_a_deleted_one(settings):
    async def leave_log():
        async with open_store(settings) as store:
            await store.secrets.put("note", b"old")
            return (settings.state_dir / "store.db-wal").read_bytes()

    async def first_start():
        async with open_store(settings) as store:
            return await store.secrets.get("note")

    log = asyncio.run(leave_log())
    (settings.state_dir / "store.db").unlink()
    (settings.state_dir / "store.db-wal").write_bytes(log)
    assert asyncio.run(first_start()) is None


def test_the_backup_command_names_a_wrong_file(tmp_path, monkeypatch):
    monkeypatch.setattr("appliance.config.load_settings", Settings)
    passphrase, pipe = tmp_path / "passphrase", tmp_path / "pipe"
    passphrase.write_text(PASSPHRASE, encoding="utf-16")
    with pytest.raises(typer.BadParameter, match="UTF-8"):
        commands.backup(tmp_path / "box.backup", passphrase)
    passphrase.write_text(PASSPHRASE)
    os.mkfifo(pipe)
    with pytest.raises(Problem, match="no plain file"):
        commands.backup(pipe, passphrase)


@pytest.mark.slow
def test_a_box_moves_to_a_new_machine_and_changes_its_key(tmp_path):
    passphrase, archive = tmp_path / "passphrase", tmp_path / "box.backup"
    passphrase.write_text(PASSPHRASE + "\n")
    with Service(tmp_path / "old", scripted=True) as old:
        token = old.token("kitchen tablet")
        first = respond(old.http(token), "a secret question")
        task_id = submit(old.http(token), script("a secret answer", {"sleep": 1}, {"count": 5}))
        follow(old.http(token), task_id, most=2)
        refusal = old.device(admin=True).post(f"{API}/backup", json={"passphrase": PASSPHRASE})
        problem(refusal, 403, "admin_required")
        old.lmsp("backup", archive, "--passphrase-file", passphrase)
        assert "Stop it first" in old.lmsp("rotate-key", check=False).stderr
        # The journal is there too, since the service is running.
        for content in (*snapshot(old.state_dir).values(), archive.read_bytes()):
            assert not any(word in content for word in (b"a secret", b"kitchen", token.encode()))

    new = Service(tmp_path / "new", scripted=True)
    passphrase.write_bytes(b"\xef\xbb\xbf" + PASSPHRASE.encode() + b"\r\n")
    assert "kitchen tablet" in new.lmsp("restore", archive, "--passphrase-file", passphrase).stdout
    key = new.key_file.read_text()
    new.lmsp("rotate-key")
    with new:
        device = new.http(token)
        assert device.get(f"{API}/responses/{first['id']}").json() == first
        assert text_in(follow(device, task_id)) == "a secret answer" + counted(5)
    new.key_file.write_text(key)
    assert "is not the key" in new.refused_start()
