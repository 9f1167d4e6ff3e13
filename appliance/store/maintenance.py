"""Backing up, restoring and changing the key.

Each writes a whole new file and then renames it, so a kill leaves either the old state or the new.
"""

import logging
import os
import sqlite3
import unicodedata
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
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
from appliance.store.folder import PlainRow, database_path, locked, settle_key, write_database
from appliance.store.schema import DEVICES, FORMAT, TABLES, Table

log = logging.getLogger(__name__)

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
        write_database(settings, cipher, rows)
        return [
            DeviceRecord.model_validate_json(plain).device
            for _, _, plain in _rows(settings, cipher, only=DEVICES.name)
            if plain
        ]


def rotate_key(settings: Settings, new_key_file: Path | None) -> None:
    """Encrypt every record anew: under the key given, or under a new one in the old one's place."""
    with locked(settings):
        if not database_path(settings).exists():
            raise Fatal(f"There is no store in {settings.state_dir}.")
        old = settle_key(settings)
        pending = keys.next_key_path(settings.key_file)
        if new_key_file:
            keys.check_apart(new_key_file, settings.state_dir)
        else:
            keys.check_replaceable(settings.key_file, settings.state_dir)
        new = keys.read_key(new_key_file) if new_key_file else keys.create_key(pending)
        if new is None:
            raise Fatal(f"There is no key at {new_key_file}.")
        write_database(settings, new, _rows(settings, old))
        if new_key_file is None:
            files.replace(pending, settings.key_file)


def _rows(settings: Settings, cipher: Cipher, only: str | None = None) -> Iterator[PlainRow]:
    revoked = marked_revoked(settings.state_dir)
    with closing(sqlite3.connect(database_path(settings), check_same_thread=False)) as connection:
        connection.execute("BEGIN")
        for table in [TABLES[only]] if only else TABLES.values():
            for row in connection.execute(table.select):
                # A device's own row starts with its id, and the rows that it owns go on with it.
                if revoked.isdisjoint(row[: min(2, len(table.identity))]):
                    yield table.name, list(row[:-1]), _plain(table, cipher, row)


def _plain(table: Table, cipher: Cipher, row: Sequence[object]) -> bytes:
    """A damaged record goes along empty, and so stays damaged: a gap would pass unnoticed."""
    try:
        return table.unseal(cipher, row)
    except ValueError:
        log.warning("The stored record %s is damaged. All others are copied.", row[0])
        return b""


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
