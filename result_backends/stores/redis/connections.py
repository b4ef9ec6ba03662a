"""Connections that keep to an attempt's deadline, and round trips on them.

Commands go straight to pooled connections. That skips the client's own retries, which a ready
client may have on, and its decoding of replies.
"""

from __future__ import annotations

import ssl
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from operator import methodcaller
from time import monotonic
from typing import Any, Protocol, TypeVar

from redis import (
    VERSION,
    Connection,
    ConnectionPool,
    SSLConnection,
    UnixDomainSocketConnection,
    exceptions,
)
from redis.utils import HIREDIS_AVAILABLE

from result_backends._runtime import deadline
from result_backends.stores._shared.pool import Pool
from result_backends.stores._shared.sockets import TimedSocket
from result_backends.stores._shared.unsent import mark_unsent

if HIREDIS_AVAILABLE:
    from hiredis import pack_command

T = TypeVar("T")
Address = tuple[str, int]
Command = tuple[Any, ...]

#: Before redis-py 5.3 a pool wants one, and since then it warns of one.
_COMMAND_NAME = () if VERSION >= (5, 3) else ("GET",)
#: redis-py makes these subclasses of ConnectionError, but a retry cannot mend them.
LOGIN_ERRORS = (exceptions.AuthenticationError, exceptions.AuthorizationError)
#: Seconds between two looks at a busy connection. One that closes in between costs a retry.
_TRUST = 0.002
_NUMBERS = frozenset({int, float})


class _SecureSocket(TimedSocket):
    def sendall(self, data: bytes) -> None:
        try:
            super().sendall(data)
        except (ssl.SSLEOFError, ConnectionError):
            # In TLS 1.3 a server turns our certificate down after the handshake. Reading raises
            # its reason, which tells that from a passing reset.
            self.recv(1)
            raise


def _timed(base: Any) -> Any:
    def connect(self: Any) -> TimedSocket:
        made = base._connect(self)  # noqa: SLF001 (the one way to its socket)
        return (_SecureSocket if isinstance(self, SSLConnection) else TimedSocket)(made)

    return type(base.__name__, (base,), {"_connect": connect, "trusted_until": 0.0})


UNIX = _timed(UnixDomainSocketConnection)
#: Connection classes, keyed by whether they use TLS.
DIRECT = {False: _timed(Connection), True: _timed(SSLConnection)}
#: We pack for these. redis-py calls hiredis too, but first looks at each argument in Python.
_WITH_HIREDIS = {UNIX, *DIRECT.values()} if HIREDIS_AVAILABLE else set()


class Node(Protocol):
    """Holds the connections to one server."""

    @property
    def host(self) -> str: ...

    def use(self, work: Callable[..., T], *args: Any) -> T: ...

    def take(self) -> Any: ...

    def discard(self, connection: Any) -> None: ...

    def close(self) -> None: ...


def _is_quiet(connection: Any) -> bool:
    """Return False if the server has closed this connection while it was idle."""
    now = monotonic()
    if now < connection.trusted_until:
        return True
    connection.trusted_until = now + _TRUST
    try:
        return not connection.can_read()
    except (exceptions.ConnectionError, exceptions.TimeoutError, OSError):
        return False


class OwnNode(Pool[Any]):
    """Pools our own connections. ``locate`` gives each new one's address, or a socket's path."""

    host = ""

    def __init__(self, locate: Callable[[], Address | str], options: Mapping[str, Any]) -> None:
        self._locate = locate
        self._options = options = dict(options)
        self._tls = bool(options.pop("ssl"))
        timeout, most = options.pop("attempt_timeout"), options.pop("max_connections")
        disconnect = methodcaller("disconnect")
        super().__init__(self._log_in, disconnect, timeout, most=most, usable=_is_quiet)

    def _log_in(self) -> Any:
        address = self._locate()
        if isinstance(address, str):
            connection = UNIX(path=address, **self._options)
        else:
            self.host, port = address
            connection = DIRECT[self._tls](host=self.host, port=port, **self._options)
        connection.connect()
        return connection


def node_at(address: Address | str, options: Mapping[str, Any]) -> Node:
    return OwnNode(lambda: address, options)


@dataclass(frozen=True)
class BorrowedNode:
    """Uses a ready client's pool."""

    pool: ConnectionPool

    @property
    def host(self) -> str:
        return str(self.pool.connection_kwargs["host"])

    def use(self, work: Callable[..., T], *args: Any) -> T:
        connection = self.take()
        try:
            result = work(connection, *args)
        except BaseException:
            self.discard(connection)
            raise
        self.pool.release(connection)
        return result

    def take(self) -> Any:
        try:
            return self.pool.get_connection(*_COMMAND_NAME)
        except Exception as exc:
            mark_unsent(exc)
            raise

    def discard(self, connection: Any) -> None:
        connection.disconnect()
        self.pool.release(connection)

    def close(self) -> None:
        self.pool.disconnect(inuse_connections=False)


def exchange(node: Node, commands: Sequence[Command]) -> list[Any]:
    """Make one round trip, and return each command's reply or rejection."""
    return node.use(exchange_on, commands)


def numbers_as_text(command: Command) -> Command:
    """Return the command with its numbers as text.

    hiredis crashes the process if a signal handler raises while it formats a number.
    """
    if _NUMBERS.isdisjoint(map(type, command)):
        return command
    return tuple([repr(part) if type(part) in _NUMBERS else part for part in command])


def ask_on(connection: Any, command: Command) -> Any:
    """Return the reply or rejection of one command, which has no numbers in it."""
    if type(connection) in _WITH_HIREDIS:
        connection.send_packed_command([pack_command(command)], connection.health_check_interval)
    else:
        connection.send_command(*command)
    try:
        return connection.read_response(disable_decoding=True)
    except exceptions.ResponseError as exc:
        return exc


def exchange_on(connection: Any, commands: Sequence[Command]) -> list[Any]:
    commands = list(map(numbers_as_text, commands))
    if len(commands) == 1:
        return [ask_on(connection, commands[0])]
    if type(connection) in _WITH_HIREDIS:
        packed = b"".join(map(pack_command, commands))
        connection.send_packed_command([packed], connection.health_check_interval)
    else:
        connection.send_packed_command(connection.pack_commands(commands))
    replies: list[Any] = []
    for _ in commands:
        try:
            replies.append(connection.read_response(disable_decoding=True))
        except exceptions.ResponseError as exc:
            replies.append(exc)
    return replies


def checked(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, exceptions.ResponseError):
            raise reply
    return replies


def ask_any(nodes: Sequence[Node], turn: int, ask: Callable[[Node], T]) -> T:
    """Return the first answer from these servers. ``ask`` raises ``TryAgainError`` to skip one.

    Each ``turn`` starts at the next, so that one that is silent or out of date cannot spoil every
    attempt. Each server gets half of the time that is left.
    """

    def ask_within(seconds: float, node: Node) -> T:
        deadline.start(seconds)
        return ask(node)

    turn %= len(nodes)
    errors: list[Exception] = []
    for place, node in enumerate([*nodes[turn:], *nodes[:turn]], 1):
        share = deadline.left() / 2 if place < len(nodes) else deadline.left()
        try:
            return copy_context().run(ask_within, share, node)
        except (exceptions.RedisError, TimeoutError) as exc:
            errors.append(exc)
    # Raise the error that says most: a server's own answer comes before a failure to connect.
    kinds = exceptions.TryAgainError, (exceptions.ResponseError, *LOGIN_ERRORS), Exception
    error = next(error for kind in kinds for error in errors if isinstance(error, kind))
    mark_unsent(error)
    raise error
