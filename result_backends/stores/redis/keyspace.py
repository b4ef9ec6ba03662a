"""``Keyspace``: one backend's keys, and how commands and scripts reach the servers."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from redis import exceptions

from result_backends._model import new_token
from result_backends._runtime import clock, deadline
from result_backends._runtime.process import PerProcess
from result_backends.stores._shared.naming import key_prefix
from result_backends.stores._shared.packing import utf8
from result_backends.stores.redis.connections import Command, checked
from result_backends.stores.redis.replicas import Replicas
from result_backends.stores.redis.scripts import Script
from result_backends.stores.redis.topology import Servers

_FOREIGN_REPLY = re.compile("WRONGTYPE")
#: The most milliseconds by which the server is found to be ahead.
_MOST_SKEW = 30 * 86_400_000
NO_INDEX = "index needs one Redis server that runs scripts, to keep it in step with the records"


class Keyspace:
    """Holds all the state of one Redis backend. ``timeout`` gives an attempt's seconds."""

    def __init__(
        self,
        connect: Callable[[], Servers],
        timeout: Callable[[], float],
        namespace: str,
        replicas: Replicas | None,
        *,
        has_index: bool,
        owns_connections: bool,
    ) -> None:
        self.servers = PerProcess(connect)
        self.prefix = key_prefix(namespace, "task")
        self.group_prefix = key_prefix(namespace, "group")
        self.index_key = self.group_prefix + b"index" if has_index else None
        self.replicas = replicas
        #: It turns False once the server has refused this user a script.
        self.runs_scripts = True
        self._timeout = timeout
        self._owns_connections = owns_connections

    def begin(self) -> Servers:
        """Start an attempt's deadline, and return the servers."""
        deadline.start(self._timeout())
        return self.servers.get()

    def close(self) -> None:
        """Close this process's connections, unless they are a ready client's."""
        if (servers := self.servers.pop()) and self._owns_connections:
            servers.close()

    def key(self, task_id: str) -> bytes:
        return self.prefix + utf8(task_id)

    def replicas_for(self, durable: bool) -> Replicas | None:
        """Return the replicas that such a write waits for, if any."""
        replicas = self.replicas
        return replicas if replicas and (durable or replicas.for_every_write) else None

    def gives_up_scripts(self, error: Exception) -> bool:
        """Use transactions from now on if they are an answer to ``error``, and return whether."""
        denied = isinstance(error, exceptions.NoPermissionError) and "'eval" in str(error).lower()
        if denied and self.servers.get().one_keyspace:
            self.runs_scripts = False
        return not self.runs_scripts


def is_reply(exc: object, pattern: re.Pattern[str]) -> bool:
    """Return whether this is a server's rejection whose text starts with the pattern."""
    return isinstance(exc, exceptions.ResponseError) and any(
        pattern.match(str(text)) for text in (exc, getattr(exc, "status_code", ""))
    )


def unless_foreign(replies: list[Any]) -> list[Any]:
    """Raise any rejection, but give None for a key that holds another type, as MGET does."""
    return checked([None if is_reply(reply, _FOREIGN_REPLY) else reply for reply in replies])


def send(
    servers: Servers, commands: Sequence[Command], replicas: Replicas | None = None
) -> list[Any]:
    """Send commands whose first argument is their key, and return each reply or rejection."""
    return servers.send([command[1] for command in commands], commands, replicas)


def script_call(script: Script, keys: Sequence[bytes], arguments: Sequence[bytes]) -> Command:
    """Return the command that runs a script which the server has."""
    return b"EVALSHA", script.digest, b"%d" % len(keys), *keys, *arguments


def run_script(
    servers: Servers, script: Script, call: Command, replicas: Replicas | None = None
) -> Any:
    """Send a ``script_call``, and then the script's source if the server lacks it."""
    try:
        return servers.ask(call[3], call, replicas)
    except exceptions.NoScriptError:
        pass
    return servers.ask(call[3], (b"EVAL", script.source, *call[2:]), replicas)


def run_scripts(
    servers: Servers, script: Script, calls: Sequence[Command], replicas: Replicas | None
) -> list[Any]:
    """Do as ``run_script`` for many calls, with each rejection in the place of its reply."""
    keys = [call[3] for call in calls]
    replies = servers.send(keys, calls, replicas)
    if exceptions.NoScriptError not in map(type, replies):
        return replies
    # Only the nodes that lacked the script have yet to run their calls.
    rest = [i for i, reply in enumerate(replies) if isinstance(reply, exceptions.NoScriptError)]
    commands = [(b"EVAL", script.source, *calls[index][2:]) for index in rest]
    again = servers.send([keys[index] for index in rest], commands, replicas)
    for index, reply in zip(rest, again, strict=True):
        replies[index] = reply
    return replies


def server_time(keyspace: Keyspace, task_id: str) -> tuple[int, int] | None:
    """Return the bounds of the time on the id's server, from how long a key has left.

    That needs no right but to write, and passes a proxy. Neither is so of TIME, which is asked
    only of a server that is too full for the key.
    """
    key = keyspace.key(task_id) + b"\xff%d" % new_token()  # no id's, since it is not UTF-8
    end = clock.now() // 1000 + _MOST_SKEW
    commands = [(b"SET", key, b"", b"PX", 1000), (b"PEXPIREAT", key, end), (b"PTTL", key)]
    servers = keyspace.begin()
    try:
        left = checked(send(servers, [*commands, (b"DEL", key)]))[2]
    except exceptions.OutOfMemoryError:
        seconds, microseconds = map(int, servers.ask(key, (b"TIME",)))
        return (seconds * 10**6 + microseconds,) * 2
    return ((end - left) * 1000, (end - left + 1) * 1000) if left > 0 else None
