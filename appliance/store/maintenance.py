"""Backing up, restoring and changing the key.

Each writes a whole new file and then renames it, so a kill leaves either the old state or the new.
"""

import os
import shutil
import sqlite3
import unicodedata
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO

from msgspec import msgpack

from appliance import files
from appliance.config import Settings
from appliance.protocol.devices import Device
from appliance.protocol.errors import Fatal
from appliance.store import keys
from appliance.store.cipher import Cipher
from appliance.store.devices import DeviceRecord, marked_revoked
from appliance.store.folder import PlainRow, database_path, draft_database, locked, settle_key
from appliance.store.schema import DEVICES, FORMAT, TABLES

# A backup is this line with the format's number, a salt, and numbered frames. A frame is a length
# and an encrypted list of rows. An empty list ends it, which shows that the file is not cut short.
_MAGIC = b"lmsp-backup "
_SALT_BYTES = 16
_FRAME_BYTES = 2**20


def backup(settings: Settings, cipher: Cipher, passphrase: str) -> Generator[bytes, None, None]:
    """The store as it is at one moment, readable with the passphrase alone."""
    salt = os.urandom(_SALT_BYTES)
    outer = _passphrase_cipher(passphrase, salt)
    yield b"%s%d\n%s" % (_MAGIC, FORMAT, salt)
    for number, rows in enumerate(chain(_grouped(_rows(settings, cipher)), [[]])):
        frame = outer.seal(msgpack.encode(rows), f"backup/{FORMAT}/{number}")
        yield len(frame).to_bytes(4) + frame


def restore(
    settings: Settings, source: BinaryIO, passphrase: str, *, replace: bool
) -> list[Device]:
    """Returns the devices whose tokens now work."""
    keys.check_apart(settings.key_file, settings.state_dir)
    rows = _read_backup(source, passphrase)
    # A wrong passphrase shows here, before anything is created.
    rows = chain([next(rows)], rows)
    with locked(settings):
        if database_path(settings).exists() and not replace:
            raise Fatal(
                f"There is a store in {settings.state_dir} already. To put the backup in its "
                "place, and lose what it holds, add --replace."
            )
        cipher = keys.read_key(settings.key_file)
        if cipher is None:
            keys.check_lasting(settings.key_file, settings.state_dir)
            cipher = keys.create_key(settings.key_file)
        _install(settings, draft_database(settings, cipher, rows))
        return [
            DeviceRecord.model_validate_json(plain).device
            for _, _, plain in _rows(settings, cipher, only=DEVICES.name)
        ]


def rotate_key(settings: Settings, new_key_file: Path | None) -> None:
    """Encrypt every record anew: under the key given, or under a new one in the old one's place."""
    with locked(settings):
        if not database_path(settings).exists():
            raise Fatal(f"There is no store in {settings.state_dir}.")
        old = settle_key(settings)
        pending = keys.next_key_path(settings.key_file)
        if new_key_file is None and not _replaceable(settings.key_file):
            raise Fatal(
                f"{settings.key_file} cannot be replaced; it may be a Podman secret. Make a new "
                "secret, pass it with --new-key-file, and start with that one from then on."
            )
        new = keys.read_key(new_key_file) if new_key_file else keys.create_key(pending)
        if new is None:
            raise Fatal(f"There is no key at {new_key_file}.")
        _install(settings, draft_database(settings, new, _rows(settings, old)))
        if new_key_file is None:
            files.replace(pending, settings.key_file)


def _replaceable(path: Path) -> bool:
    return os.access(path.parent, os.W_OK) and not path.is_mount()


def _install(settings: Settings, draft: Path) -> None:
    database = database_path(settings)
    # The prompt cache is under the old key, and about the old conversations.
    shutil.rmtree(settings.cache_dir, ignore_errors=True)
    # The old store's log must be folded into it first, or it would be applied to the new one.
    if database.exists():
        with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(database)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    for suffix in ("-wal", "-shm"):
        Path(f"{database}{suffix}").unlink(missing_ok=True)
    files.replace(draft, database)


def _rows(settings: Settings, cipher: Cipher, only: str | None = None) -> Iterator[PlainRow]:
    revoked = marked_revoked(settings.state_dir)
    with closing(sqlite3.connect(database_path(settings), check_same_thread=False)) as connection:
        connection.execute("BEGIN")
        for table in [TABLES[only]] if only else TABLES.values():
            for row in connection.execute(table.select):
                # A device's own row starts with its id, and the rows that it owns go on with it.
                if revoked.isdisjoint(row[: min(2, len(table.identity))]):
                    try:
                        yield table.name, list(row[:-1]), table.unseal(cipher, row)
                    except ValueError:
                        raise Fatal(f"The stored record {row[0]} is damaged.") from None


def _grouped(rows: Iterator[PlainRow]) -> Iterator[list[PlainRow]]:
    group: list[PlainRow] = []
    size = 0
    for row in rows:
        group.append(row)
        size += len(row[2])
        if size >= _FRAME_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _read_backup(source: BinaryIO, passphrase: str) -> Iterator[PlainRow]:
    found = source.readline(32).removeprefix(_MAGIC).strip()
    if not found.isdigit():
        raise Fatal("This file is not a backup that `lmsp backup` made.")
    if int(found) > FORMAT:
        raise Fatal(f"The backup has format {int(found)}. Restore it with a newer release.")
    cipher = _passphrase_cipher(passphrase, source.read(_SALT_BYTES))
    for number in count():
        frame = source.read(int.from_bytes(source.read(4)))
        try:
            plain = cipher.unseal(frame, f"backup/{int(found)}/{number}")
        except ValueError:
            cause = "The backup" if number else "The passphrase is wrong, or the backup"
            raise Fatal(f"{cause} is damaged or cut short. Nothing was changed.") from None
        if not (rows := msgpack.decode(plain, type=list[PlainRow])):
            return
        yield from rows


def _passphrase_cipher(passphrase: str, salt: bytes) -> Cipher:
    # Keyboards differ in how they compose the same accented letter.
    return Cipher.from_passphrase(unicodedata.normalize("NFKC", passphrase).encode(), salt)
