"""The service's settings, from the environment."""

from __future__ import annotations

import math
import os
from pathlib import Path
from urllib.parse import quote


def _text(name: str, default: str) -> str:
    return os.environ.get(name, "").strip() or default


def _number(name: str, default: float, most: float = math.inf, *, whole: bool = False) -> float:
    text = _text(name, str(default))
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < most + 1 or (whole and not value.is_integer()):
        kind = f"a whole number from 1 to {most}" if whole else "a number of seconds above 0"
        raise SystemExit(f"{name} must be {kind}, not {text!r}")
    return value


HOST = _text("JOBS_HOST", "127.0.0.1")
PORT = int(_number("JOBS_PORT", 8000, 65535, whole=True))
CONCURRENCY = int(_number("JOBS_CONCURRENCY", 2, 1000, whole=True))

DATA = Path(_text("JOBS_DATA", "job-data")).expanduser().absolute()
_EMBEDDED_RESULTS = f"sqlite:///{quote(str(DATA))}/results.db"
_EMBEDDED_BROKER = f"sqla+sqlite:///{quote(str(DATA))}/broker.db"
RESULT_URL = _text("RESULT_BACKEND_URL", _EMBEDDED_RESULTS).removeprefix("rb+")
BROKER_URL = _text("JOBS_BROKER_URL", _EMBEDDED_BROKER)
EMBEDDED_BROKER = BROKER_URL == _EMBEDDED_BROKER
USES_DATA = EMBEDDED_BROKER or RESULT_URL == _EMBEDDED_RESULTS

SWEEP_EVERY = _number("JOBS_SWEEP_EVERY", 5 * 60)
STUCK_AFTER = _number("JOBS_STUCK_AFTER", 30 * 60)
QUEUED_AT_MOST = _number("JOBS_QUEUED_AT_MOST", 24 * 3600)
HEARTBEAT = _number("JOBS_HEARTBEAT", 10)
