"""Reading the collections of Celery's own MongoDB backend."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from typing import Any

from pymongo import MongoClient

from result_backends.backend import Backend
from result_backends.stores._shared.history import Row, Where


def rows(backend: Backend, where: Where) -> Generator[Row, None, None]:
    """Yield each of Celery's tasks, and then each of its groups."""
    url = replace(backend.url, hosts=backend.url.hosts or (("localhost", None),))
    patience = backend.settings.attempt_timeout * 1000
    timeouts: dict[str, Any] = {"serverSelectionTimeoutMS": 3000, "socketTimeoutMS": patience}
    client: MongoClient[dict[str, Any]] = MongoClient(url.render(reveal=True), **timeouts)
    with client:
        database = client[url.path.strip("/") or "celery"]
        names = where.table or "celery_taskmeta", where.group_table or "celery_groupmeta"
        for name, is_group in zip(names, (False, True), strict=True):
            for document in database[name].find(batch_size=500):
                yield Row(str(document.pop("_id")), is_group, document, ("result",))
