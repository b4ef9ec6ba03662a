"""A Django app: ``django://`` URLs, the admin, a management command and system checks."""

from result_backends.errors import missing_driver

try:
    import django  # noqa: F401
except ModuleNotFoundError:
    raise missing_driver("Django", "django") from None

from result_backends.integrations.django.project import get_backend

__all__ = ["get_backend"]
