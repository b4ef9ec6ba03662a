"""fakeredis, which runs the store's Lua through lupa."""

from __future__ import annotations

import importlib

from fakeredis import FakeRedis, FakeServer


def client() -> FakeRedis:
    importlib.import_module("lupa")  # without it fakeredis would merely not know EVAL
    return FakeRedis(server=FakeServer())
