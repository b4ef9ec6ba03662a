"""Choosing what a write waits for, and naming the settings that can lose an acknowledged one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pymongo import WriteConcern

from result_backends.errors import ConfigurationError

_WHERE = "the URL or the client's options"


def is_replicated(hello: Mapping[str, Any]) -> bool:
    """Return whether the server that sent this greeting is a replica set's, or a router."""
    return "setName" in hello or hello.get("msg") == "isdbgrid"


def for_every_write(given: WriteConcern, replicated: bool) -> WriteConcern:
    """Return the user's write concern, with a majority unless it names another number."""
    if not given.acknowledged:
        raise ConfigurationError("w=0 hides whether a write was refused; remove it")
    return WriteConcern(**{"w": "majority", **given.document}) if replicated else given


def with_journal(concern: WriteConcern) -> WriteConcern:
    """Return a write concern that also waits for the journal, unless the user has decided that."""
    if concern.document.get("fsync"):  # the same wait, and the driver refuses the two together
        return concern
    return WriteConcern(**{"j": True, **concern.document})


def risks(given: WriteConcern, hello: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each of the user's options that can lose an acknowledged result."""
    found, options = [], given.document
    if options.get("j") is False and not options.get("fsync"):
        found.append(
            "With journal=false, a crash of MongoDB loses the last acknowledged results: "
            f"remove it from {_WHERE}."
        )
    if isinstance(copies := options.get("w"), int) and not _is_majority(copies, hello):
        found.append(
            f"With w={copies}, a change of MongoDB's primary can lose acknowledged results: "
            f"set w=majority in {_WHERE}."
        )
    return found


def _is_majority(copies: int, hello: Mapping[str, Any]) -> bool:
    if "setName" not in hello:
        return not is_replicated(hello)  # a router does not say how large its shards are
    members = sum(len(hello.get(kind, ())) for kind in ("hosts", "passives", "arbiters"))
    return copies > members // 2
