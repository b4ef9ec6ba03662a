"""The stores, one module each, and the types that a new store's primitives use."""

from result_backends._model import Change, Query, Record
from result_backends.stores._shared.packing import pack, unpack

__all__ = ["Change", "Query", "Record", "pack", "unpack"]
