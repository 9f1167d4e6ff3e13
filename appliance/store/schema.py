"""The store's format.

A table's columns are its identity, then its bookkeeping, then `sealed`, which holds all that a user
wrote. The identity is bound into the encryption, so a record moved to another row does not open.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from appliance.store.cipher import Cipher

FORMAT = 1


@dataclass(frozen=True)
class Table:
    name: str
    identity: tuple[str, ...]
    bookkeeping: tuple[str, ...] = ()

    @property
    def columns(self) -> str:
        return ", ".join((*self.identity, *self.bookkeeping, "sealed"))

    @property
    def select(self) -> str:
        return f"SELECT {self.columns} FROM {self.name}"

    @property
    def insert(self) -> str:
        marks = "?, " * (len(self.identity) + len(self.bookkeeping))
        return f"INSERT INTO {self.name} ({self.columns}) VALUES ({marks}?)"

    def seal(self, cipher: Cipher, row: Sequence[object], plain: bytes) -> bytes:
        """`row` starts with the values of the identity."""
        return cipher.seal(plain, self._place(row))

    def unseal(self, cipher: Cipher, row: Sequence[object]) -> bytes:
        sealed = row[-1]
        if not isinstance(sealed, bytes):
            raise ValueError("the record is not encrypted")
        return cipher.unseal(sealed, self._place(row))

    def _place(self, row: Sequence[object]) -> str:
        return "/".join((self.name, *map(str, row[: len(self.identity)])))


SECRETS = Table("secrets", ("name",))
DEVICES = Table("devices", ("id",))
TURNS = Table("turns", ("id", "owner", "parent"), ("expires_at",))
TASKS = Table("tasks", ("id", "owner"), ("idempotency", "expires_at"))
JOURNAL = Table("journal", ("task", "owner", "entry", "last_event"))
TABLES = {table.name: table for table in (SECRETS, DEVICES, TURNS, TASKS, JOURNAL)}

# Every store has this secret, so opening it also proves the key.
SERVICE_ID = "service_id"

_COUNT_USAGE = """
CREATE TRIGGER {table}_added AFTER INSERT ON {table} BEGIN
    INSERT INTO usage VALUES (new.owner, length(new.sealed))
    ON CONFLICT (owner) DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER {table}_removed AFTER DELETE ON {table} BEGIN
    UPDATE usage SET bytes = bytes - length(old.sealed) WHERE owner = old.owner;
END;
"""

SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA user_version = {FORMAT};

CREATE TABLE secrets (name TEXT PRIMARY KEY, sealed BLOB NOT NULL);
CREATE TABLE devices (id TEXT PRIMARY KEY, sealed BLOB NOT NULL);

-- A turn holds only what it added to its parent, so a conversation costs linear storage.
CREATE TABLE turns (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, parent TEXT,
    expires_at INTEGER NOT NULL, sealed BLOB NOT NULL
);
CREATE INDEX turns_by_owner ON turns (owner);
CREATE INDEX turns_by_expiry ON turns (expires_at);

-- expires_at is NULL until the task has ended.
CREATE TABLE tasks (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL,
    idempotency BLOB, expires_at INTEGER, sealed BLOB NOT NULL
);
CREATE INDEX tasks_by_owner ON tasks (owner, id);
CREATE INDEX tasks_by_expiry ON tasks (expires_at);
CREATE UNIQUE INDEX tasks_by_idempotency ON tasks (owner, idempotency);

-- Entry 0 is the task's request. Each later one is a commit of its progress.
CREATE TABLE journal (
    task TEXT NOT NULL REFERENCES tasks ON DELETE CASCADE, owner TEXT NOT NULL,
    entry INTEGER NOT NULL, last_event INTEGER NOT NULL, sealed BLOB NOT NULL,
    PRIMARY KEY (task, last_event, entry)
);

CREATE TABLE usage (owner TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
{_COUNT_USAGE.format(table="turns")}
{_COUNT_USAGE.format(table="journal")}
"""
