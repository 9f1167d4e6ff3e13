"""The state folder: its lock, and the checks that come before anything in it is changed."""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from appliance import files
from appliance.config import Settings
from appliance.protocol.errors import Fatal
from appliance.store import keys
from appliance.store.cipher import Cipher
from appliance.store.schema import FORMAT, SCHEMA, SECRETS, SERVICE_ID, TABLES

# A table's name, a row's other columns, and its record in the clear.
PlainRow = tuple[str, list[Any], bytes]


def database_path(settings: Settings) -> Path:
    return settings.state_dir / "store.db"


def preflight(settings: Settings) -> Cipher | None:
    """Return the key, or None if a first start is to create one. Changes nothing."""
    keys.check_apart(settings.key_file, settings.state_dir)
    check_writable(settings.state_dir)
    cipher = keys.read_key(settings.key_file)
    database = database_path(settings)
    if not database.exists():
        if cipher is None:
            keys.check_lasting(settings.key_file, settings.state_dir)
            check_writable(settings.key_file.parent)
        return cipher
    proof = _read_proof(database)
    if cipher and _opens(cipher, proof):
        return cipher
    if (pending := _pending_key(settings, proof)) is not None:
        return pending
    fault = "is not the key of" if cipher else "is missing, and it alone opens"
    raise Fatal(
        f"The key {settings.key_file} {fault} the store in {settings.state_dir}. Nothing was "
        "changed. Bring back the right key (its volume or secret), or restore a backup with "
        "`lmsp restore --replace`."
    )


def settle_key(settings: Settings) -> Cipher:
    """The key, created if this is a first start. Finishes a rotation that was interrupted."""
    cipher = preflight(settings) or keys.create_key(settings.key_file)
    database = database_path(settings)
    if database.exists() and _pending_key(settings, _read_proof(database)):
        files.replace(keys.next_key_path(settings.key_file), settings.key_file)
    return cipher


@contextmanager
def locked(settings: Settings) -> Iterator[None]:
    """Be the state's only writer. The kernel lets go of the lock when the process dies."""
    try:
        settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(settings.state_dir, os.O_RDONLY)
    except OSError as error:
        raise keys.denied(settings.state_dir, error) from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Fatal(
                f"An appliance is running on the state in {settings.state_dir}. Stop it first."
            ) from None
        yield
    finally:
        os.close(descriptor)


def write_database(settings: Settings, cipher: Cipher, rows: Iterable[PlainRow]) -> None:
    """Write a whole store beside the real one, and then put it in that one's place."""
    database = database_path(settings)
    try:
        draft = files.new_draft(database)
        with closing(sqlite3.connect(draft)) as connection, connection:
            connection.executescript("PRAGMA journal_mode = OFF;" + SCHEMA)
            for name, row, plain in rows:
                table = TABLES[name]
                connection.execute(table.insert, (*row, table.seal(cipher, row, plain)))
        # The prompt cache is under the old key, and about the old conversations.
        shutil.rmtree(settings.cache_dir, ignore_errors=True)
        _drop_log(database)
        files.replace(draft, database)
    except (sqlite3.Error, OSError) as error:
        raise Fatal(
            f"Cannot write a new store in {settings.state_dir}: {error}. Check that its volume "
            "has room for one beside the old, which stays as it is."
        ) from None
    finally:
        files.draft_of(database).unlink(missing_ok=True)


def _drop_log(database: Path) -> None:
    """Fold the old store's log into it, or it would be applied to the new one."""
    try:
        if database.exists():
            with closing(sqlite3.connect(database)) as connection:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    except sqlite3.DatabaseError as error:
        # A damaged store has nothing more to lose. One that merely cannot be written has.
        if isinstance(error, sqlite3.OperationalError):
            raise
    for suffix in ("-wal", "-shm"):
        Path(f"{database}{suffix}").unlink(missing_ok=True)


def check_writable(folder: Path) -> Path:
    """Returns the folder or, if it is yet to be made, its nearest parent that exists."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
    except OSError as error:
        raise keys.denied(folder, error) from None
    if not nearest.is_dir():
        raise Fatal(f"{nearest} is a file, where a folder is needed.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise keys.denied(folder, OSError(0, "it is not writable"))
    return nearest


def _read_proof(database: Path) -> tuple[str, bytes]:
    # Unless a log is waiting to be read, `immutable` keeps SQLite from making files beside it.
    mode = "mode=ro" if Path(f"{database}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?{mode}", uri=True)) as connection:
            (found,) = connection.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise Fatal(
                    f"The store {database} has format {found}, and this release reads up to "
                    f"{FORMAT}. Nothing was changed. Run the newer release that wrote it."
                )
            query = f"{SECRETS.select} WHERE name = ?"
            proof: tuple[str, bytes] = connection.execute(query, (SERVICE_ID,)).fetchone()
    except sqlite3.DatabaseError as error:
        raise Fatal(
            f"Cannot open the store {database} as uid {os.getuid()}: {error}. Nothing was changed. "
            "If it is damaged, restore a backup with `lmsp restore --replace`."
        ) from None
    return proof or (SERVICE_ID, b"")


def _pending_key(settings: Settings, proof: tuple[str, bytes]) -> Cipher | None:
    pending = keys.read_key(keys.next_key_path(settings.key_file))
    return pending if pending and _opens(pending, proof) else None


def _opens(cipher: Cipher, proof: tuple[str, bytes]) -> bool:
    try:
        SECRETS.unseal(cipher, proof)
    except ValueError:
        return False
    return True
