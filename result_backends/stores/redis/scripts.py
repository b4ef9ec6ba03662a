"""Loading the Lua scripts beside this file."""

from __future__ import annotations

import hashlib
import math
import re
from importlib.resources import files
from string import Template

import msgpack

from result_backends._model import DELETED, KEPT_FIELDS, NO_OPTIONAL_FIELDS, OPTIONAL_FIELDS
from result_backends._model.past import LONGEST_PAST
from result_backends.stores._shared.packing import HEAD_BYTES

_PLACES = {name: str(place) for place, name in enumerate(OPTIONAL_FIELDS, 1)}
#: The scripts learn from these where each optional field is, so a new field changes no script.
_CONSTANTS = {
    **{name.upper(): place for name, place in _PLACES.items()},
    "KEPT": ", ".join(_PLACES[name] for name in KEPT_FIELDS),
    "NO_FIELDS": "'" + "".join(f"\\{byte}" for byte in msgpack.packb(NO_OPTIONAL_FIELDS)) + "'",
    "LONGEST_PAST": str(LONGEST_PAST),
    "DELETED": f"'{DELETED}'",
    "HEAD_BYTES": f"'{HEAD_BYTES}'",
}


def _source(name: str) -> str:
    text = files("result_backends.stores.redis").joinpath(name).read_text("utf-8")
    return re.sub(r"-- include (\S+)", lambda line: _source(line[1]), text)


class Script:
    """Holds a script, with each ``-- include`` line and each constant filled in."""

    def __init__(self, name: str) -> None:
        self.source = Template(_source(name)).substitute(_CONSTANTS).encode()
        self.digest = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()


WRITE, GROUP_ADD, TOUCH = Script("write.lua"), Script("group_add.lua"), Script("touch.lua")
APPEND, HEADS, TRIM = Script("append.lua"), Script("heads.lua"), Script("trim.lua")
FIND, ENLIST, ADD_STEP = Script("find.lua"), Script("enlist.lua"), Script("add_step.lua")


def milliseconds(ttl: float | None) -> bytes:
    """Return a lifetime as the scripts take it, where 0 is for ever."""
    return b"0" if ttl is None else b"%d" % max(1, math.ceil(ttl * 1000))


def set_lifetime(key: bytes, ttl: float | None) -> tuple[bytes, ...]:
    """Return the command that gives a key this lifetime."""
    return (b"PERSIST", key) if ttl is None else (b"PEXPIRE", key, milliseconds(ttl))
