"""What the relay must do on a Redis broker, whose memory and acknowledgements are limited."""

from __future__ import annotations

from typing import Any

from result_backends.integrations.celery.connections import driver_of

#: Seconds after which a message goes back in its queue, if its reader has died.
_ABANDONED_AFTER = 10
#: The share of the broker's ``maxmemory`` that copies of outcomes may bring it to.
_FULLEST = 0.8


def _is_redis(connection: Any) -> bool:
    return driver_of(connection) == "redis"


def reading_options(app: Any, queue: str) -> dict[str, Any]:
    """Return transport options that keep a queue's messages in hand apart from the app's tasks.

    Those go back only after an hour.
    """
    if not _is_redis(app.connection_for_write()):
        return {}
    names = "unacked_key", "unacked_index_key", "unacked_mutex_key"
    keys = {name: f"{queue}.{name.removesuffix('_key')}" for name in names}
    return {**keys, "visibility_timeout": _ABANDONED_AFTER, "unacked_mutex_expire": 5}


def restore_abandoned(connection: Any) -> None:
    """Put back the messages that a dead reader had in hand, as other brokers do by themselves."""
    if _is_redis(connection):
        connection.default_channel.qos.restore_visible(num=100, interval=1)


def require_room(connection: Any, size: int) -> None:
    """Raise if so many more bytes would leave too little. A full Redis stops every worker."""
    if not _is_redis(connection):
        return
    channel = connection.default_channel
    with channel.conn_or_acquire() as client:
        try:
            memory = client.info("memory")
        except channel.ResponseError:  # this login may not ask
            return
    limit, evicts = memory.get("maxmemory"), memory.get("maxmemory_policy", "").startswith("all")
    if limit and not evicts and memory["used_memory"] + size > _FULLEST * limit:
        raise OSError(f"its memory is over {_FULLEST:.0%} full")
