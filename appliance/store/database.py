"""SQLite off the event loop. Writes that wait together share one commit, and so one fsync."""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from appliance.protocol.errors import Problem
from appliance.store.cipher import Cipher
from appliance.store.schema import Table

T = TypeVar("T")
Record = TypeVar("Record", bound=BaseModel)
Operation = Callable[[sqlite3.Connection], T]

_PRAGMAS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA foreign_keys = ON;
PRAGMA secure_delete = ON;
"""
# Several, so that reading one long conversation does not hold up every request.
_READERS = 4
_ERASED_AT_ONCE = 100
# Past a quota, and sometimes on a full disk, a write fails as an I/O error.
_NO_SPACE = {"SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_FSYNC"}


class Database:
    def __init__(self, path: Path, cipher: Cipher) -> None:
        self.cipher = cipher
        self._writer = _connect(path)
        self._writer.executescript(_PRAGMAS)
        self._readers = [_connect(path) for _ in range(_READERS)]
        for reader in self._readers:
            # It opens its files now, and not once the descriptors or the disk may have run out.
            reader.execute("SELECT count(*) FROM secrets").fetchone()
        self._write_thread = ThreadPoolExecutor(1, "store-write")
        self._read_threads = ThreadPoolExecutor(_READERS, "store-read")
        self._waiting: list[tuple[Operation[Any], asyncio.Future[Any]]] = []
        self._committing: asyncio.Task[None] | None = None

    async def read(self, operation: Operation[T]) -> T:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._read_threads, self._read, operation)
        except sqlite3.DatabaseError as error:
            raise _explained(error) from None

    async def write(self, operation: Operation[T]) -> T:
        """Run `operation` atomically, in the order of the calls, and return once it is on disk.

        It may be run twice, the first time undone. Cancelling the caller does not cancel it.
        """
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append((operation, done))
        if self._committing is None:
            self._committing = asyncio.create_task(self._commit_waiting())
        return await done

    async def erase(self, table: Table, condition: str, value: object) -> None:
        """Delete rows a few at a time, so that running tasks get their commits in between.

        Erased pages are overwritten through the log, so one commit would need their size again.
        """
        some = f"SELECT id FROM {table.name} WHERE {condition} LIMIT {_ERASED_AT_ONCE}"
        query = f"DELETE FROM {table.name} WHERE id IN ({some})"
        while await self.write(lambda db: db.execute(query, (value,)).rowcount):
            pass

    async def compact(self) -> None:
        """Give freed pages back to the file system, and drop the log's copies of them."""
        script = "PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);"
        loop = asyncio.get_running_loop()
        try:
            await loop.run_in_executor(self._write_thread, self._writer.executescript, script)
        except sqlite3.DatabaseError as error:
            raise _explained(error) from None

    async def close(self) -> None:
        if self._committing:
            await self._committing
        self._read_threads.shutdown()
        self._write_thread.shutdown()
        for connection in (*self._readers, self._writer):
            connection.close()

    def insert(
        self, connection: sqlite3.Connection, table: Table, row: Sequence[object], plain: bytes
    ) -> None:
        connection.execute(table.insert, (*row, table.seal(self.cipher, row, plain)))

    def unseal(self, table: Table, row: Sequence[object]) -> bytes:
        try:
            return table.unseal(self.cipher, row)
        except ValueError:
            raise damaged(row[0]) from None

    def load(self, table: Table, row: Sequence[object], shape: type[Record]) -> Record:
        try:
            return shape.model_validate_json(self.unseal(table, row))
        except ValueError:
            raise damaged(row[0]) from None

    def _read(self, operation: Operation[T]) -> T:
        reader = self._readers.pop()  # There is one for each thread.
        try:
            return operation(reader)
        finally:
            self._readers.append(reader)

    async def _commit_waiting(self) -> None:
        loop = asyncio.get_running_loop()
        while group := self._waiting:
            self._waiting = []
            operations = [operation for operation, _ in group]
            outcomes = await loop.run_in_executor(self._write_thread, self._commit, operations)
            for (_, done), outcome in zip(group, outcomes, strict=True):
                if done.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    done.set_exception(outcome)
                else:
                    done.set_result(outcome)
        self._committing = None

    def _commit(self, operations: list[Operation[Any]]) -> list[Any]:
        try:
            with self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                return [operation(self._writer) for operation in operations]
        except Exception as error:
            if len(operations) == 1:
                return [_explained(error)]
        # One operation's failure is not the others'.
        return [self._commit([operation])[0] for operation in operations]


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, check_same_thread=False, isolation_level=None)


def damaged(record_id: object) -> Problem:
    return Problem(
        "store_damaged",
        f"The stored record {record_id} is damaged. Delete it, or restore a backup.",
    )


def _explained(error: Exception) -> Exception:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith("SQLITE_CORRUPT"):
        return Problem(
            "store_damaged", "The store is damaged. Restore a backup with `lmsp restore --replace`."
        )
    if name in _NO_SPACE:
        return Problem(
            "disk_full",
            f"The appliance cannot write its state ({error}). Nothing stored was lost. Free some "
            "space on its state volume and try again.",
        )
    return error
