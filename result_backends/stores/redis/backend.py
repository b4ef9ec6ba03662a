"""The Redis store's primitives and errors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, ClassVar, Unpack, cast

from redis import exceptions

from result_backends._config import parsing
from result_backends._engine.describing import error_text
from result_backends._engine.hook_store import finishing
from result_backends._engine.store import Extras
from result_backends._model import (
    OMITTED,
    SMALL_PAYLOAD,
    Change,
    Described,
    Draft,
    Record,
    RequiredTags,
    facts_of,
    finished,
    must_last,
)
from result_backends._runtime import deadline
from result_backends._runtime.process import PerProcess
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError, too_large
from result_backends.settings import BackendOptions, Reader, RedisOptions
from result_backends.stores._shared.naming import key_prefix
from result_backends.stores._shared.options import driver_options
from result_backends.stores._shared.packing import (
    HEAD_BYTES,
    drafts_of,
    from_utf8,
    pack,
    pack_facts,
    utf8,
)
from result_backends.stores._shared.pool import PoolTimeout
from result_backends.stores._shared.unsent import unsent
from result_backends.stores.redis import journal, options, risks, scanning, topology, transactions
from result_backends.stores.redis.connections import (
    LOGIN_ERRORS,
    Command,
    checked,
    exchange,
    numbers_as_text,
)
from result_backends.stores.redis.index import Index, entries_of
from result_backends.stores.redis.keys import ReadKeys, escaped, keys_beside
from result_backends.stores.redis.push import Subscription
from result_backends.stores.redis.replicas import Replicas, awaited_for, replicas_for
from result_backends.stores.redis.replication import NotReplicated
from result_backends.stores.redis.scripts import GROUP_ADD, HEADS, WRITE, end_in, milliseconds
from result_backends.stores.redis.sending import (
    Scripting,
    is_reply,
    replies_to,
    run_script,
    unless_foreign,
)
from result_backends.stores.redis.topology import Servers
from result_backends.urls import URL

_LARGEST_PAYLOAD = 512 * 2**20 - HEAD_BYTES
_NO_INDEX = "index needs one Redis server that runs scripts, to keep it in step with the records"
_HEAD_READ = HEAD_BYTES + SMALL_PAYLOAD
# These mean that we are talking to the wrong server, or to none.
_MISDIRECTED = (
    exceptions.ReadOnlyError,
    exceptions.AskError,
    exceptions.ClusterDownError,
    exceptions.RedisClusterException,
    NotReplicated,  # as on a master that has been replaced and does not know it
)
_PERMANENT = re.compile("CERTIFICATE_VERIFY_FAILED|CERTIFICATE_REQUIRED|UNKNOWN_CA")
# Redis 6 puts the error of a script's command behind words of its own.
_IN_SCRIPT = r"(?:Error running script .*: -)?"
_READ_ONLY_REPLY = re.compile(_IN_SCRIPT + r"(READONLY|UNBLOCKED)\b")
_TRANSIENT_REPLY = re.compile(_IN_SCRIPT + r"(BUSY|NOREPLICAS|MASTERDOWN|LOADING)\b")


@lru_cache(256)
def _terms(
    ttl: float | None,
    never: frozenset[str],
    only: frozenset[str] | None,
    create: bool,
    before: int | None,
    verbatim: bool,
) -> tuple[bytes, bytes]:
    """A change's lifetime and guard, as write.lua takes them."""
    states = never if only is None else only - never
    flags = b"%d%d%d" % (create, verbatim, only is not None)
    guard = b"\xff".join([flags + (before or 0).to_bytes(8), *map(utf8, states), b""])
    return milliseconds(ttl), guard


@error_text.register(exceptions.NoPermissionError)
def _with_what_to_grant(error: Exception, namespace: str) -> str:
    keys = escaped(key_prefix(namespace, "").removesuffix(b":")).decode()
    return (
        f"NoPermissionError: {error}. Grant this Redis user the keys ~{keys}* and the commands "
        "+@read +@write +@scripting +@connection +info +wait, and for quick waits +@pubsub "
        "allchannels"
    )


def _values(servers: Servers, keys: list[bytes]) -> list[Any]:
    if servers.one_keyspace:
        try:
            values: list[Any] = servers.ask(keys[0], (b"MGET", *keys))
            return values
        except exceptions.ClusterCrossSlotError:
            servers.one_keyspace = False
    return unless_foreign(servers.send(keys, [(b"GET", key) for key in keys]))


def _head(record: Record) -> Record:
    """From the first ``_HEAD_READ`` bytes of a value, and one more."""
    return record._replace(payload=OMITTED) if len(record.payload) > SMALL_PAYLOAD else record


def _can_go_bare(change: Change) -> bool:
    return type(change) is Change and type(facts_of(change.record).tags) is not RequiredTags


class RedisBackend(Backend):
    """``client`` is a ready ``Redis`` or ``RedisCluster``, whose pool and timeouts are used."""

    store_name = "redis"
    connection_errors = (
        *(exceptions.ConnectionError, exceptions.TimeoutError, TimeoutError),
        *_MISDIRECTED,
    )
    _store_settings: ClassVar[dict[str, Reader]] = {
        "master_name": parsing.text,
        "min_other_sentinels": parsing.count,
        "sentinel_kwargs": parsing.mapping,
        "sentinel_password": parsing.text,
        "wait_for_replicas": parsing.count,
        "index": parsing.flag,
    }

    def __init__(
        self, url: str | URL | None = None, *, client: Any = None, **settings: Unpack[RedisOptions]
    ) -> None:
        super().__init__(url, **cast("BackendOptions", settings))
        url, store, timeout = self.url, self.settings.store, self.settings.attempt_timeout
        given = options.connection_options(url, driver_options(self, options.KNOWN), timeout)
        if url.scheme == "sentinel" and "master_name" not in store:
            raise ConfigurationError(
                "a sentinel:// URL needs its master's name: ?master_name=mymaster"
            )
        if url.scheme.endswith("+cluster"):
            if given["db"]:
                raise ConfigurationError("Redis Cluster has database 0 alone; use a namespace")
            if store.get("index"):
                raise ConfigurationError(_NO_INDEX)
        elif len(url.hosts) > 1 and url.scheme != "sentinel":
            raise ConfigurationError("for several Redis hosts use sentinel:// or redis+cluster://")
        self.__owned = self._shareable = client is None
        self.__servers = PerProcess(
            lambda: topology.connect(url, given, store) if self.__owned else topology.around(client)
        )
        self.__prefix = key_prefix(self.settings.namespace, "task")
        self.__group_prefix = key_prefix(self.settings.namespace, "group")
        wanted = store.get("wait_for_replicas")
        self.__replicas = replicas_for(wanted, topology.is_under_sentinel(url, client))
        self.__scripting = Scripting()
        #: False once it turns out that this user has a right to the records' keys alone.
        self.__keeps_facts = True
        self.__read_keys = ReadKeys(self.__prefix)
        read = self.__records
        self.__index = Index(self.__prefix, self.__begin, read) if store.get("index") else None
        checks = [risks.of_durable_store] + [risks.of_replicas] * (wanted is None)
        self.__extras__ = Extras(
            journal=journal.RedisJournal(
                self.__begin, self.__scripting, self.__replicas, self.__prefix
            ),
            heads=partial(read, heads=True),
            finder=self.__index,
            risks=lambda: risks.warnings(self.__begin(), *checks),
            cache_risks=lambda: risks.warnings(self.__begin(), risks.of_cache),
        )

    def __begin(self) -> Servers:
        """Start an attempt."""
        deadline.start(self.rb_engine.settings.attempt_timeout)
        return self.__servers.get()

    def _close(self) -> None:
        if (servers := self.__servers.pop()) and self.__owned:
            servers.close()

    def _is_connection_error(self, exc: Exception) -> bool:
        return is_reply(exc, _READ_ONLY_REPLY) or (
            isinstance(exc, self.connection_errors)
            and not any(isinstance(error, LOGIN_ERRORS) for error in (exc, exc.__cause__))
            and not _PERMANENT.search(str(exc))
        )

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        return (
            isinstance(exc, exceptions.TryAgainError)
            or self._is_connection_error(exc)
            or is_reply(exc, _TRANSIENT_REPLY)
        )

    def on_connection_error(self, exc: Exception) -> None:
        if (servers := self.__servers.peek()) and not isinstance(exc, PoolTimeout):
            servers.reset()

    def _may_have_landed(self, exc: Exception) -> bool:
        # A ready Sentinel client turns READONLY into a ConnectionError.
        demoted = "master is now a slave" in str(exc) and self.__replicas is None
        rejected = isinstance(exc, (exceptions.ResponseError, *LOGIN_ERRORS))
        return not (unsent(exc) or rejected or demoted)

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        try:
            return self.__write(changes, self.__keeps_facts)
        except exceptions.NoPermissionError:
            tags = {type(facts_of(change.record).tags) for change in changes}
            if RequiredTags in tags or not self.__keeps_facts:
                raise
        accepted = self.__write(changes, False)
        self.__keeps_facts = False
        return accepted

    def __write(self, changes: Sequence[Change], facts: bool) -> list[bool]:
        keys: list[bytes] = []
        arguments: list[bytes] = []
        # Whether write.lua needs the further terms.
        more = self.__index is not None
        for change in changes:
            record, ttl, never, only, create, before, verbatim = change
            if len(record.payload) > _LARGEST_PAYLOAD:
                raise too_large(record.task_id, len(record.payload), "Redis accepts 512 MiB.")
            keys.append(self.__prefix + record.task_id.encode("utf-8", "surrogatepass"))
            arguments += pack(record), *_terms(ttl, never, only, create, before, verbatim)
            more = more or type(change) is not Change
            if type(record) is not Record:
                more = more or facts or type(facts_of(record).tags) is RequiredTags
        servers, scripting, index = self.__begin(), self.__scripting, self.__index
        replicas = self.__replicas and awaited_for(self.__replicas, any(map(must_last, changes)))
        if servers.one_keyspace:
            try:
                if scripting.allowed:
                    call = self.__call(servers, keys, arguments, changes if more else (), facts)
                    outcomes = run_script(servers, WRITE, call, replicas)
                    if index:
                        index.trim_after(servers, changes)
                    return list(map(bool, outcomes))
            except exceptions.ClusterCrossSlotError:
                servers.one_keyspace = False
            except exceptions.TryAgainError:  # a slot is moving
                if index:
                    raise
            except exceptions.NoPermissionError as exc:
                scripting.do_without(exc, servers)
        if index:
            raise ConfigurationError(_NO_INDEX)
        if not scripting.allowed:
            return transactions.run(
                servers.primaries()[0],
                keys[0],
                replicas,
                lambda link: transactions.write(link, keys, changes, servers.channels, facts),
            )
        return self.__write_apart(servers, keys, arguments, changes, more, facts, replicas)

    def __write_apart(
        self,
        servers: Servers,
        keys: list[bytes],
        arguments: list[bytes],
        changes: Sequence[Change],
        more: bool,
        beside: bool,
        replicas: Replicas | None,
    ) -> list[bool]:
        """A call for each key, as a cluster needs."""

        def call(i: int, more: bool, beside: bool) -> Command:
            own = arguments[3 * i : 3 * i + 3]
            return self.__call(servers, [keys[i]], own, [changes[i]] * more, beside)

        calls = [call(i, more, beside) for i in range(len(keys))]
        replies = replies_to(servers, WRITE, calls, replicas)
        for i, change in enumerate(changes):
            # A slot that is moving takes no call with several keys. The record matters most.
            if isinstance(replies[i], exceptions.TryAgainError) and _can_go_bare(change):
                (replies[i],) = replies_to(servers, WRITE, [call(i, False, False)], replicas)
                if replies[i] == b"\1":
                    others = keys_beside([keys[i]])
                    servers.send(others, [end_in(key, change.ttl) for key in others])
        return list(map(bool, b"".join(checked(replies))))

    def __call(
        self,
        servers: Servers,
        keys: list[bytes],
        arguments: list[Any],
        more: Sequence[Change],
        beside: bool,
    ) -> Command:
        """Return a call of write.lua. With ``beside`` the records' journals and facts live on."""
        index = self.__index
        if more:
            arguments = list(arguments)
            for change in more:
                record = change.record
                facts = pack_facts(record.facts) if type(record) is Described else b""
                arguments += (
                    *journal.more_terms(change),
                    facts,
                    entries_of(record) if index else b"",
                )
            arguments = [*numbers_as_text((*arguments, len(more)))]
        if more or beside:
            keys = keys + keys_beside(keys) + ([index.key] if index else [])
        return b"EVALSHA", WRITE.digest, b"%d" % len(keys), *keys, servers.channels, *arguments

    def __drafts(self, task_ids: Sequence[str], heads: bool = False) -> list[Draft]:
        servers, keys, count = self.__begin(), self.__read_keys.of(task_ids), len(task_ids)
        read = self.__starts if heads else _values
        try:
            values = read(servers, keys) if self.__keeps_facts else None
        except exceptions.NoPermissionError:
            values = None
        if values is None:
            values = read(servers, keys[:count]) + [None] * count
            self.__keeps_facts = False
        return drafts_of(task_ids, values, values[count:])

    _read = finishing(__drafts)

    def __records(self, task_ids: Sequence[str], heads: bool = False) -> list[Record]:
        records = map(finished, self.__drafts(task_ids, heads))
        return list(map(_head, records) if heads else records)

    def __starts(self, servers: Servers, keys: list[bytes]) -> list[Any]:
        if len(keys) > 2 and servers.one_keyspace and self.__scripting.allowed:
            # One command is quicker, where the server and this user's rights allow it.
            with suppress(exceptions.ResponseError):
                call = b"EVALSHA", HEADS.digest, b"%d" % len(keys), *keys, b"%d" % _HEAD_READ
                return list(run_script(servers, HEADS, call))
        return unless_foreign(servers.send(keys, [(b"GETRANGE", k, 0, _HEAD_READ) for k in keys]))

    def _delete(self, task_ids: Sequence[str]) -> None:
        keys = [self.__prefix + utf8(task_id) for task_id in task_ids]
        beside = keys_beside(keys)
        commands = [*((b"DEL", key) for key in keys), *((b"UNLINK", key) for key in beside)]
        # A user with no right to the keys beside a record has written none.
        checked(self.__begin().send(keys + beside, commands, self.__replicas)[: len(keys)])

    def _scan(self, cursor: Any) -> tuple[list[Record], Any]:
        return scanning.scan(self.__begin(), self.__prefix, cursor)

    def _subscribe(self) -> Subscription:
        servers = self.__begin()
        channels = servers.channels + self.__prefix
        return Subscription(servers.primaries()[0], channels, self.settings.attempt_timeout)

    def _ping(self) -> None:
        servers = self.__servers.get()
        self._read(["result-backends-health"])
        if not servers.one_keyspace:
            for node in servers.primaries():
                checked(exchange(node, [("PING",)]))

    def __ask_group(self, command: str, group: str, *arguments: Any) -> Any:
        key = self.__group_prefix + utf8(group)
        return checked(self.__begin().send([key], [(command, key, *arguments)]))[0]

    def _group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        entry = self.__group_prefix + utf8(group), utf8(member), payload
        return self.__scripting.run(
            self.__begin(),
            GROUP_ADD,
            (1, *entry, milliseconds(ttl)),
            lambda link: transactions.group_add(link, *entry, ttl),
            self.__replicas,
        )

    def _group_count(self, group: str) -> int:
        return int(self.__ask_group("HLEN", group))

    def _group_read(self, group: str, cursor: Any) -> tuple[dict[str, bytes], Any]:
        cursor, flat = self.__ask_group("HSCAN", group, cursor or 0, "COUNT", 1000)
        return dict(zip(map(from_utf8, flat[::2]), flat[1::2], strict=True)), int(cursor) or None

    def _group_drop(self, group: str) -> None:
        self.__ask_group("UNLINK", group)
