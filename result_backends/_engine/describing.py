"""A driver's error as one printable line without passwords."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import singledispatch
from typing import Any

from result_backends import urls
from result_backends.codec.printing import printed
from result_backends.settings import Settings

_SECRET_WORDS = ("password", "passwd", "secret", "token", "key", "credential")
_LONGEST = 600


@singledispatch
def error_text(error: BaseException, namespace: str) -> str:
    """An error's class and message. A store may register better words for its driver's errors."""
    message = printed(str, error).strip()
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def describe(error: BaseException, secrets: Iterable[str], namespace: str = "") -> str:
    line = " ".join(urls.redact(error_text(error, namespace), list(secrets)).split())[:_LONGEST]
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def secrets_in(url: urls.URL, settings: Settings) -> tuple[str, ...]:
    found = url.password, *_secret_values(settings.driver_options), *_secret_values(settings.store)
    return tuple(secret for secret in found if secret and isinstance(secret, str))


def is_secret(name: object) -> bool:
    return any(word in str(name).lower() for word in _SECRET_WORDS)


def _secret_values(options: Mapping[str, Any]) -> Iterator[Any]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_values(value)
        elif is_secret(name):
            yield value
