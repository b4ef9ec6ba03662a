"""The tenants of a Django project, for the Django app and for Celery's backend."""

from result_backends.errors import missing_driver

try:
    import django  # noqa: F401
except ModuleNotFoundError:
    raise missing_driver("Django", "django") from None
