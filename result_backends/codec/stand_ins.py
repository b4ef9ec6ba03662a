"""The stand-ins that a reader gets for an exception, or a part of one, that cannot be itself."""

from __future__ import annotations

import json
import pkgutil
from abc import ABCMeta
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Generic

from result_backends.errors import RemoteError

#: The attribute in which a stand-in keeps its stored data, so that it can be stored again.
DATA = "__stored__"


@lru_cache(maxsize=1024)
def subclass(base: type[Exception], module: str, name: str, fixed: tuple[str, ...]) -> Any:
    """Both a ``base`` and a ``RemoteError``, which prints the stored message.

    ``fixed`` are attributes that an extension type lets nobody set.
    """
    hooks = [cls for cls in base.__mro__ if "__init_subclass__" in vars(cls)]
    if type(base) not in (type, ABCMeta) or set(hooks) - {object, Generic}:
        raise TypeError("a subclass would run the user's code")
    namespace = {
        **dict.fromkeys(fixed),
        "__module__": module,
        "__qualname__": name,
        "__str__": lambda self: str(vars(self)[DATA]["message"]),
        "__reduce__": lambda self: (_rebuild, (vars(self)[DATA],)),
    }
    bases = (RemoteError,) if issubclass(RemoteError, base) else (base, RemoteError)
    return type(base)(name.rpartition(".")[2], bases, namespace)  # type: ignore[misc]


def _rebuild(data: dict[str, Any]) -> Any:
    return pkgutil.resolve_name("result_backends.codec.exceptions:rebuild")(data)


def answer(value: Any, *args: Any, **keywords: Any) -> Any:
    """A method that returns what the original's did."""
    return value


class Headers(dict[str, Any]):
    """HTTP headers, found in any letter case."""

    def __missing__(self, name: str) -> Any:
        return {key.lower(): value for key, value in self.items()}[name.lower()]

    def __contains__(self, name: object) -> bool:
        return str(name).lower() in map(str.lower, self)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is get)


class Response(SimpleNamespace):
    """An HTTP response, under the names that the common clients use."""

    @property
    def status(self) -> Any:
        return self.status_code

    @property
    def reason_phrase(self) -> Any:
        return self.reason

    @property
    def ok(self) -> bool:
        return bool(self.status_code < 400)

    @property
    def content(self) -> bytes:
        return str(self.text).encode()

    def json(self) -> Any:
        return json.loads(self.text)
