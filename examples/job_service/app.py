"""The Celery application. One URL gives it its result store, with tiers or without."""

from __future__ import annotations

from celery import Celery
from kombu.transport import sqlalchemy

from result_backends import Backend

from . import config

JOBS_QUEUE, UPKEEP_QUEUE = "jobs", "upkeep"

app = Celery("job_service", broker=config.BROKER_URL, backend=f"rb+{config.RESULT_URL}")
app.conf.update(
    result_backend_transport_options={
        # Under Celery only SUCCESS is final by default. Here no id is ever run again.
        "final_states": ["SUCCESS", "FAILURE", "REVOKED"],
        # Each step claims and reports for itself, and fails if it stops reporting.
        "tracking": False,
    },
    result_expires=None,
    task_default_queue=JOBS_QUEUE,
    # So that a worker holds no step that it is not running.
    task_acks_late=True,
    worker_prefetch_multiplier=1,
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    beat_scheduler="celery.beat:Scheduler",
    beat_schedule={
        "sweep": {
            "task": "sweep",
            "schedule": config.SWEEP_EVERY,
            "options": {"queue": UPKEEP_QUEUE},
        }
    },
)
if config.EMBEDDED_BROKER:
    # It is polled, by default once a second, and not for two once a worker has all it may take.
    sqlalchemy.Transport.polling_interval = 0.1
    app.conf.worker_prefetch_multiplier = 16
elif config.BROKER_URL.startswith("redis"):
    app.conf.broker_transport_options = {"socket_timeout": 5, "socket_connect_timeout": 5}


def store() -> Backend:
    """The records that Celery writes, without Celery's interface."""
    backend: Backend = app.backend.store
    return backend
