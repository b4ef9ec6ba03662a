"""The dashboard, as an ASGI app. It needs the extra ``web``."""

from result_backends.errors import missing_driver

try:
    from result_backends.web.app import create_app
except ModuleNotFoundError as exc:
    raise missing_driver(exc.name or "starlette", "web") from None

__all__ = ["create_app"]
