"""Finding a store's folder in a spool, and learning which of the entries there are its own."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from result_backends._engine.engine import Engine
from result_backends._engine.identity import identity_of
from result_backends._engine.store import Store
from result_backends._model import digest
from result_backends._spool.entries import Owner
from result_backends._spool.folder import Folder
from result_backends.errors import ConfigurationError


def folder_of(engine: Engine, directory: Path | None = None) -> Folder:
    """Return the store's own part of a spool. This does no I/O."""
    store, settings = engine.store, engine.settings
    address, root = store.address(), directory or settings.spool
    if not isinstance(root, Path):
        if address is None:
            raise ConfigurationError(
                "the default spool needs a URL that says where the store is. For a store in "
                "memory or a ready client, name a directory that no other store uses."
            )
        root = _state_folder() / "spool"
    label = store.uri() + (settings.namespace and f" (namespace {settings.namespace})")
    login = store.traits.login
    owner = Owner(login and digest(login)[:16])
    return Folder(root / digest(address or label)[:32], owner, label, settings.spool_max_bytes)


def learn_identity(store: Store, folder: Folder) -> None:
    """Ask the store for its identity, and tell the folder. This is one attempt."""
    identity = identity_of(store)
    # It becomes part of files' names, so nothing that the store holds is taken as it is.
    folder.owner = folder.owner._replace(identity=digest(identity)[:32])


def _state_folder() -> Path:
    import platformdirs

    # With no home, older versions return a path that starts with "~", and newer ones raise.
    with suppress(RuntimeError):
        if (path := platformdirs.user_state_path("result-backends", appauthor=False)).is_absolute():
            return path
    raise ConfigurationError(
        "the default spool needs a home folder, and this user has none. Set HOME or "
        "XDG_STATE_HOME, or name a directory in the setting spool."
    )
