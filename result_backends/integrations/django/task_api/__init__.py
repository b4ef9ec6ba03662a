"""Django's own task API: ``django.tasks``, and the package django-tasks that came before it.

This module only connects to their signals. The others are imported with a process's first task.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any


@cache
def packages() -> list[str]:
    """Return the names of those of the two packages that are installed."""
    return [name for name in ("django.tasks", "django_tasks") if find_spec(name)]


def classes(module: str, name: str) -> tuple[Any, ...]:
    """Return each installed package's class of that name."""
    return tuple(getattr(import_module(f"{package}.{module}"), name) for package in packages())


@cache
def watch() -> None:
    """Have every task recorded from now on."""
    for package in packages():
        signals = import_module(f"{package}.signals")
        for event in "enqueued", "started", "finished":
            getattr(signals, f"task_{event}").connect(_receiver(event), weak=False)
    for backend in classes("backends.immediate", "ImmediateBackend"):
        backend.enqueue = _ending_its_run(backend.enqueue)


def _recording() -> Any:
    return import_module(f"{__name__}.recording")


def _receiver(event: str) -> Callable[..., None]:
    def receive(task_result: Any, **_: Any) -> None:
        getattr(_recording(), event)(task_result)

    return receive


def _ending_its_run(enqueue: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the immediate backend's ``enqueue``, which sends no signal after an interrupt."""

    @wraps(enqueue)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        with _recording().failing_what_is_interrupted():
            return enqueue(*args, **keywords)

    return wrapper
