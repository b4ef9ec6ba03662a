"""Connections that keep to an attempt's deadline, and round trips on them.

Commands go straight to pooled connections. That skips the client's own retries, which a ready
client may have on, and its decoding of replies.
"""

from __future__ import annotations

import ssl
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from redis import Connection, ConnectionPool, SSLConnection, UnixDomainSocketConnection, exceptions
from redis.sentinel import SentinelManagedConnection, SentinelManagedSSLConnection

from result_backends.stores._shared import deadline
from result_backends.stores._shared.unsent import mark_unsent

T = TypeVar("T")
Address = tuple[str, int]
Command = Sequence[Any]

#: redis-py makes these subclasses of ConnectionError, but a retry cannot mend them.
LOGIN_ERRORS = (exceptions.AuthenticationError, exceptions.AuthorizationError)


class _SecureSocket(deadline.TimedSocket):
    def sendall(self, data: bytes) -> None:
        try:
            super().sendall(data)
        except (ssl.SSLEOFError, ConnectionError):
            # In TLS 1.3 a server turns our certificate down after the handshake. Reading raises
            # its reason, which tells that from a passing reset.
            self.recv(1)
            raise


def _timed(base: Any) -> Any:
    def connect(self: Any) -> deadline.TimedSocket:
        open_socket = partial(base._connect, self)  # noqa: SLF001 (the one way to its socket)
        made = deadline.connect_in_time(open_socket, lambda late: late.close())
        return (_SecureSocket if isinstance(self, SSLConnection) else deadline.TimedSocket)(made)

    return type(base.__name__, (base,), {"_connect": connect})


UNIX = _timed(UnixDomainSocketConnection)
#: Connection classes, keyed by whether they use TLS.
DIRECT = {False: _timed(Connection), True: _timed(SSLConnection)}
MANAGED = {False: _timed(SentinelManagedConnection), True: _timed(SentinelManagedSSLConnection)}


def pool_at(address: Address, options: Mapping[str, Any]) -> ConnectionPool:
    options = dict(options)
    return ConnectionPool(
        DIRECT[bool(options.pop("ssl"))], host=address[0], port=address[1], **options
    )


def exchange(pool: ConnectionPool, commands: Sequence[Command]) -> list[Any]:
    """One round trip. A command that the server rejects has its error in place of a reply."""
    try:
        connection = pool.get_connection()
    except Exception as exc:
        mark_unsent(exc)
        raise
    try:
        if len(commands) == 1:
            connection.send_command(*commands[0])
        else:
            connection.send_packed_command(connection.pack_commands(commands))
        replies: list[Any] = []
        for _ in commands:
            try:
                replies.append(connection.read_response(disable_decoding=True))
            except exceptions.ResponseError as exc:
                replies.append(exc)
        return replies
    except BaseException:
        # Also on Ctrl-C or a time limit, or the next caller would read this one's reply.
        connection.disconnect()
        raise
    finally:
        pool.release(connection)


def checked(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, exceptions.ResponseError):
            raise reply
    return replies


def ask_any(pools: Sequence[ConnectionPool], turn: int, ask: Callable[[ConnectionPool], T]) -> T:
    """The first answer from these servers. ``ask`` raises ``TryAgainError`` to pass one over.

    Each ``turn`` starts at the next, so that one that is silent or out of date cannot spoil every
    attempt. Each server gets half of the time that is left.
    """
    turn %= len(pools)
    errors: list[exceptions.RedisError] = []
    for place, pool in enumerate([*pools[turn:], *pools[:turn]], 1):
        share = deadline.left() / 2 if place < len(pools) else deadline.left()
        rest = deadline.left() - share
        deadline.start(share)
        try:
            return ask(pool)
        except exceptions.RedisError as exc:
            errors.append(exc)
        finally:
            deadline.start(deadline.left() + rest)
    # Raise the error that says most: a server's own answer comes before a failure to connect.
    kinds = exceptions.TryAgainError, (exceptions.ResponseError, *LOGIN_ERRORS), Exception
    error = next(error for kind in kinds for error in errors if isinstance(error, kind))
    mark_unsent(error)
    raise error
