"""The stores, one module each, and the types that a new store's primitives use."""

from result_backends._engine.store import Journal, JournalRange, Schema, StoredEntry
from result_backends._model import Change, NewStep, Query, Record
from result_backends._model.search import Finder
from result_backends.stores._shared.packing import pack, unpack

__all__ = [
    "Change",
    "Finder",
    "Journal",
    "JournalRange",
    "NewStep",
    "Query",
    "Record",
    "Schema",
    "StoredEntry",
    "pack",
    "unpack",
]
