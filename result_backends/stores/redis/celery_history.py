"""Reading the keys of Celery's own Redis backend."""

from __future__ import annotations

from collections.abc import Generator
from itertools import islice

from result_backends.backend import Backend
from result_backends.stores._shared.history import Row, Where
from result_backends.stores.redis.clients import client_for
from result_backends.stores.redis.keys import escaped

_TASK, _GROUP = b"celery-task-meta-", b"celery-taskset-meta-"
#: What a chord in progress keeps under its group's key.
_CHORD_SUFFIXES = b".j", b".t", b".s"


def rows(backend: Backend, where: Where) -> Generator[Row, None, None]:
    prefix = (where.key_prefix or "").encode()
    prefix += b"_" if prefix and prefix[-1:] not in b":_-." else b""
    with client_for(backend) as client:
        for kind in _TASK, _GROUP:
            start = prefix + kind
            found = client.scan_iter(escaped(start) + b"*", count=1000)
            wanted = (key for key in found if kind == _TASK or not key.endswith(_CHORD_SUFFIXES))
            while keys := list(islice(wanted, 100)):
                pipeline = client.pipeline(transaction=False)
                for key in keys:
                    pipeline.get(key)
                    pipeline.pttl(key)
                replies = pipeline.execute(raise_on_error=False)
                for key, data, left in zip(keys, replies[::2], replies[1::2], strict=True):
                    if data is not None:
                        name = key[len(start) :].decode(errors="backslashreplace")
                        data = data if isinstance(data, bytes) else b""
                        yield Row(
                            name, kind == _GROUP, data, ttl=left / 1000 if left >= 0 else None
                        )
