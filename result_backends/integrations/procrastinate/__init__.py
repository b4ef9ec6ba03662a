"""Results for Procrastinate's jobs."""

from result_backends.errors import missing_driver

try:
    import procrastinate  # noqa: F401
except ModuleNotFoundError as exc:
    raise missing_driver("procrastinate", "procrastinate") from exc

from result_backends.integrations.procrastinate.backend import ProcrastinateBackend

__all__ = ["ProcrastinateBackend"]
