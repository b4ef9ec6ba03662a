"""The MongoDB store, on pymongo."""

from result_backends.errors import missing_driver

try:
    import pymongo  # noqa: F401
except ModuleNotFoundError:
    raise missing_driver("pymongo", "mongodb") from None

from result_backends.stores.mongodb.backend import MongoBackend

__all__ = ["MongoBackend"]
