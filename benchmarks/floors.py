"""The most that any code could reach with our records and commands: the driver alone sends them.

What a write sends is made ahead of the clock, and a read decodes the result and nothing else.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import hiredis
import msgpack
import psycopg
import pymongo
import redis
import sqlalchemy as sa

from benchmarks import rivals
from benchmarks.measure import VALUE
from benchmarks.stores import Race, ids_for_each_round, writes_and_reads
from result_backends import Backend
from result_backends._engine.changes import state
from result_backends._model import Change
from result_backends.stores._shared.naming import table_name
from result_backends.stores.mongodb.documents import to_document
from result_backends.stores.redis import RedisBackend
from result_backends.stores.redis.writing import script_call_for
from result_backends.stores.sql import notifications, writes
from result_backends.stores.sql.statements import Statements

FLOOR = "the driver alone"
_NAMESPACE = "f"
_PACKED = len(msgpack.packb(VALUE))

#: Sends one prepared write, by its id; and reads the bytes that end in each id's result.
Driver = tuple[Callable[[str], object], Callable[[Sequence[str]], Sequence[bytes]]]


def _redis(url: str, changes: dict[str, Change]) -> Driver:
    connection = redis.ConnectionPool.from_url(url).make_connection()
    keyspace = RedisBackend(url, namespace=_NAMESPACE)._rb_keyspace
    servers = keyspace.servers.get()
    calls = {key: script_call_for(keyspace, servers, [one], {}) for key, one in changes.items()}

    def ask(command: tuple[bytes, ...]) -> Any:
        connection.send_packed_command([hiredis.pack_command(command)], False)
        return connection.read_response(disable_decoding=True)

    return lambda key: ask(calls[key]), lambda ids: ask((b"MGET", *map(keyspace.key, ids)))


def _mongodb(url: str, changes: dict[str, Change]) -> Driver:
    db = pymongo.MongoClient(rivals.as_durable(url)).get_default_database()
    name = table_name(_NAMESPACE, "tasks")
    tasks, end = db[name], datetime.now(UTC) + timedelta(days=1)
    documents = {key: to_document(change.record, end) for key, change in changes.items()}

    def read(ids: Sequence[str]) -> list[bytes]:
        where = {"_id": ids[0] if len(ids) == 1 else {"$in": ids}}
        reply = db.command({"find": name, "filter": where, "batchSize": len(ids) + 1})
        return [document["payload"] for document in reply["cursor"]["firstBatch"]]

    return lambda key: tasks.insert_one(documents[key]), read


def _sql(url: str, changes: dict[str, Change]) -> Driver:
    sql = Statements(_NAMESPACE, sa.create_engine(rivals.stock_url(url)[3:]).dialect)
    if sql.family == "postgresql":
        cursor, options = psycopg.connect(url, autocommit=True).cursor(), {"binary": True}
        question = notifications.is_awaited(sql.tasks.name)
    else:
        db = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
        cursor, options, question = db.execute("PRAGMA synchronous=FULL"), {}, None
    sent: list[tuple[Any, ...]] = []
    recorder = SimpleNamespace(execute=lambda *call: sent.append(call))
    for key, change in changes.items():
        shape, values = writes.parameters(change, only_usual=True)
        sql.write(shape, question).run(recorder, values | {"mark": notifications.mark(key)})
    calls = dict(zip(changes, sent, strict=True))

    def read(ids: Sequence[str]) -> list[bytes]:
        length, keys = sql.keys(ids)
        statement = sql.read(length, False)
        cursor.execute(statement.text, keys, **options, **statement.options)
        return [row[3] for row in cursor.fetchall()]

    return lambda key: cursor.execute(*calls[key]), read


DRIVERS = {"redis": _redis, "postgresql": _sql, "mongodb": _mongodb, "sqlite": _sql}


def floor(store: str, url: str) -> Race:
    """Beside the bare driver, and Huey where it runs."""
    ids = ids_for_each_round()
    with Backend.from_url(url, namespace=_NAMESPACE) as backend:
        backend.mark_as_done("creates the tables and indexes, and loads the script")
        prepare = partial(state, backend.rb_engine)
        changes = {key: prepare(key, VALUE, "SUCCESS") for batch in ids for key in batch}
    write, read = DRIVERS[store](url, changes)
    field = {
        FLOOR: rivals.Rival(
            lambda key, value, state: write(key),
            lambda key: msgpack.unpackb(read([key])[0][-_PACKED:]),
            lambda keys: [msgpack.unpackb(data[-_PACKED:]) for data in read(keys)],
        ),
        "bare driver": rivals.bare(url),
    }
    if store in ("redis", "sqlite"):
        field["Huey"] = rivals.huey(url)
    return writes_and_reads(field, ids)
