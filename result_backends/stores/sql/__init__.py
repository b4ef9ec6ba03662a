"""The SQL store, on SQLAlchemy Core: SQLite, PostgreSQL, MySQL and MariaDB."""

from result_backends.stores.sql.backend import SQLBackend

__all__ = ["SQLBackend"]
