"""``BackendProxy``: one object that stands for the backend of whichever tenant is calling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, SupportsIndex, TypeVar

from result_backends.errors import ConfigurationError

T = TypeVar("T")


class Backends(Protocol):
    """The backends of a project's tenants."""

    #: The one for tasks that have no tenant.
    public: Any

    def of(self, tenant: str | None) -> Any:
        """Return that tenant's backend, or for None that of the calling thread's tenant."""

    def close(self) -> None: ...


class BackendProxy:
    """Passes each use on to the backend of the calling thread's tenant.

    So it may be kept in a global, whichever tenant's request made it.
    """

    __slots__ = ("__weakref__", "_policies", "backends")

    backends: Backends
    _policies: Sequence[Mapping[str, Any]]

    def __init__(self, backends: Backends, policies: Sequence[Mapping[str, Any]] = ()) -> None:
        object.__setattr__(self, "backends", backends)
        object.__setattr__(self, "_policies", policies)

    def of(self, tenant: str | None = None) -> Any:
        """Return that tenant's own backend, by default the caller's."""
        return self.view_of(self.backends.of(tenant))

    def view_of(self, backend: Any) -> Any:
        """Return the backend with the retry settings that ``using`` has given this proxy."""
        for policy in self._policies:
            backend = backend.using(**policy)
        return backend

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.backends.public)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.of(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.of(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.of(), name)

    def using(self, **policy: Any) -> BackendProxy:
        """Return a view with other retry settings, which follows the tenant too."""
        self.backends.public.using(**policy)  # a bad setting is raised here
        return BackendProxy(self.backends, (*self._policies, policy))

    def once(self, **terms: Any) -> Any:
        """Return a decorator whose function follows the tenant of each call."""
        return type(self.backends.public).once(self, **terms)

    def close(self) -> None:
        """Close every tenant's backend."""
        self.backends.close()

    def __enter__(self) -> BackendProxy:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.of().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<the current tenant's {self.backends.public!r}>"


def pinned(backend: T, tenant: str | None = None) -> T:
    """Return a backend that stays with one tenant, by default the caller's, on any thread."""
    found: T = backend.of(tenant) if isinstance(backend, BackendProxy) else backend
    return found


def unproxied(backend: T) -> T:
    """Return the backend for tasks that have no tenant, for a task system that knows of none."""
    if not isinstance(backend, BackendProxy):
        return backend
    found: T = backend.view_of(backend.backends.public)
    return found


def refuse_proxy(backend: object, what: str) -> None:
    """Raise for a proxy, where one tenant's backend would be kept and serve all the others."""
    if isinstance(backend, BackendProxy):
        raise ConfigurationError(
            f"{what} cannot follow the current tenant. Give it one tenant's backend, such as "
            "get_backend(request.tenant), or name the schema: django://default?schema=public"
        )
