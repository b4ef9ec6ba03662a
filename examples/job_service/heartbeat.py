"""Which workers are alive: each renews a short-lived record, so any broker will do."""

from __future__ import annotations

import logging
import threading
import time
from typing import Any

from result_backends import BackendError

from . import config
from .app import store

logger = logging.getLogger(__name__)
_ALIVE = "WORKER"


def start(sender: Any, **_: object) -> None:
    """For Celery's ``worker_ready`` signal."""
    threading.Thread(target=_beat, args=(sender.hostname,), daemon=True).start()


def _beat(worker: str) -> None:
    while True:
        try:
            store().store_result(worker, None, _ALIVE, expires=3 * config.HEARTBEAT)
        except BackendError as exc:
            logger.warning("missed a heartbeat: %s", exc)
        time.sleep(config.HEARTBEAT)


def live_workers() -> list[str]:
    return sorted(meta.task_id for meta in store().list_tasks(state=_ALIVE, limit=1000).items)
