"""Filling a store with the database's own means, for the tests and the benchmarks.

Record n has the id ``t`` and n in seven digits, and is a millisecond newer than record n - 1.
One in 50 is a FAILURE and the rest are SUCCESS. One in 50 is named ``rare`` and the rest ``usual``.
"""

from result_backends._model import Record
from result_backends._search.listing import write_cursor
from result_backends.stores._shared.packing import pack
from result_backends.stores.redis.connections import checked

#: When record 0 was created, in microseconds since 1970.
START = 1_700_000_000_000_000
FILTERS = {
    "unfiltered": {},
    "rare state": {"state": "FAILURE"},
    "usual state": {"state": "SUCCESS"},
    "rare name": {"name": "rare"},
    "usual name": {"name": "usual"},
}
_DAY = 86_400 * 10**6
_SERIES = {
    "sqlite": "(WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {0}) "
    "SELECT n FROM s) AS s",
    "postgresql": "generate_series(1, CAST({0} AS BIGINT)) AS s(n)",
    "mariadb": "(SELECT seq AS n FROM seq_1_to_{0}) AS s",
}
_ID = {
    "sqlite": "printf('t%07d', n)",
    "postgresql": "'t' || lpad(CAST(n AS TEXT), 7, '0')",
    "mariadb": "CONCAT('t', LPAD(n, 7, '0'))",
}
_FILL_REDIS = """
for n = tonumber(ARGV[1]), tonumber(ARGV[2]) do
  local created = struct.pack('>I8', tonumber(ARGV[3]) + n * 1000)
  redis.call('SET', ARGV[4] .. string.format('t%07d', n), '\\1' .. created .. ARGV[5])
end
"""


def task_id(n):
    return f"t{n:07d}"


def created_at(n):
    return START + n * 1000


def cursor_at(n):
    """The cursor that a listing gives after record n."""
    return write_cursor(Record(task_id(n), "", None, b"", created_at(n), *[0] * 5))


def sql(backend, text):
    """Run a statement on one of the backend's own connections, and return any rows."""

    def run(cursor):
        cursor.execute(text)
        return cursor.fetchall() if cursor.description else None

    return backend._rb_store.tables.attempt(run)


def fill(backend, count, *, expired=False):
    """Store records 1 to ``count``, whose result is ``{"pages": 3}``."""
    backend.mark_as_done("schema", {"pages": 3})
    (model,) = backend._read(["schema"])
    backend._delete(["schema"])
    end = START + (_DAY if expired else 36_500 * _DAY)
    fillers = {"mongodb": _fill_mongodb, "redis": _fill_redis}
    fillers.get(backend.store_name, _fill_sql)(backend, count, model.payload, end)


def _fill_sql(backend, count, payload, end):
    store, table = backend.store_name, backend._rb_store.sql.tasks.name
    data = f"decode('{payload.hex()}', 'hex')" if store == "postgresql" else f"X'{payload.hex()}'"
    created = f"{START} + n * 1000"
    columns = {
        "task_id": _ID[store],
        "state": "CASE WHEN n % 50 = 0 THEN 'FAILURE' ELSE 'SUCCESS' END",
        "name": "CASE WHEN n % 50 = 1 THEN 'rare' ELSE 'usual' END",
        "payload": data,
        **dict.fromkeys(["created_at", "updated_at"], created),
        **dict.fromkeys(["expires_at", "evict_at"], f"{end} + n * 1000"),
        **dict.fromkeys(["first_token", "token"], "n"),
    }
    sql(
        backend,
        f"INSERT INTO {table} ({', '.join(columns)}) "
        f"SELECT {', '.join(columns.values())} FROM {_SERIES[store].format(count)}",
    )
    # Both servers gather these figures by themselves, a little later. SQLite never does.
    if store != "sqlite":
        sql(backend, f"ANALYZE {'TABLE' * (store == 'mariadb')} {table}")


def _fill_mongodb(backend, count, payload, end):
    def one_in_50(rest, then, otherwise):
        return {"$cond": [{"$eq": [{"$mod": ["$n", 50]}, rest]}, then, otherwise]}

    def after(moment):
        return {"$add": [moment, {"$multiply": ["$n", 1000]}]}

    tasks = backend._rb_server.attempt(lambda db: db).tasks
    digits = {"$substrBytes": [{"$toString": {"$add": ["$n", 10**7]}}, 1, 7]}
    document = {
        "_id": {"$concat": ["t", digits]},
        "format": {"$literal": 3},
        "state": one_in_50(0, "FAILURE", "SUCCESS"),
        "name": one_in_50(1, "rare", "usual"),
        "payload": {"$literal": payload},
        **dict.fromkeys(["created_at", "updated_at"], after(START)),
        "expires_at": after(end),
        "evict_at": {"$toDate": {"$add": [end // 1000, "$n"]}},
        **dict.fromkeys(["first_token", "token"], "$n"),
    }
    last = {"$min": [{"$add": ["$from", 1000]}, count + 1]}
    tasks.database.aggregate(
        [
            {"$documents": [{"from": first} for first in range(1, count + 1, 1000)]},
            {"$project": {"n": {"$range": ["$from", last]}}},
            {"$unwind": "$n"},
            {"$project": document},
            {"$out": tasks.name},  # which keeps the collection's indexes
        ]
    )


def _fill_redis(backend, count, payload, end):
    """Every record is a SUCCESS named ``usual``, and none expires."""
    prefix = backend._rb_keyspace.prefix
    rest = pack(Record("", "SUCCESS", "usual", payload, START, None, START, None, 1, 1))[9:]
    for first in range(1, count + 1, 50_000):
        arguments = first, min(count, first + 49_999), START, prefix, rest
        checked(backend._rb_keyspace.begin().send([prefix], [("EVAL", _FILL_REDIS, 0, *arguments)]))
