"""Fakes, failure injection and the contract suite."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from result_backends.errors import missing_driver
from result_backends.testing.fakes import FAKES, fake_backend
from result_backends.testing.faults import Failures, inject_failures
from result_backends.testing.tasks import FakeTask, fake_task

if TYPE_CHECKING:
    from result_backends.testing.contract import BackendContract

__all__ = [
    "FAKES",
    "BackendContract",
    "Failures",
    "FakeTask",
    "fake_backend",
    "fake_task",
    "inject_failures",
]


def __getattr__(name: str) -> Any:
    # Only the contract needs pytest.
    if name == "BackendContract":
        if find_spec("pytest") is None:
            raise missing_driver("pytest", "testing")
        from result_backends.testing.contract import BackendContract

        return BackendContract
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
