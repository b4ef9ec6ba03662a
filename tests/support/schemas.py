"""Making a SQL store's schema that of an older release."""

from result_backends._migrations.sql import format_columns
from result_backends._model import OPTIONAL_FIELDS
from result_backends.stores.sql.schema import search_indexes
from tests.support import bulk

_NEW_IN_FORMAT_2 = (
    *("facts_first_token", "tags", "run_started_at"),
    *("facts_token", "worker", "queue", "attempt", "error_type"),
)
_SINCE_FORMAT_1 = *OPTIONAL_FIELDS, *(column.name for column in format_columns())


def without_side_tables(backend):
    for kind in "journal", "tags":
        table = f"rb_{kind}_{backend.settings.namespace}"
        bulk.sql(backend, f"DROP TABLE IF EXISTS {table}")
        if backend.store_name == "sqlite":
            bulk.sql(backend, f"DROP TRIGGER IF EXISTS {table}_ends")


def without_search_indexes(backend, prefix="ix_"):
    table = f"rb_tasks_{backend.settings.namespace}"
    on = f" ON {table}" * (backend.store_name in ("mariadb", "mysql"))
    for name in search_indexes(table, "postgresql"):
        if name.startswith(prefix):
            bulk.sql(backend, f"DROP INDEX {name}{on}")


def _without_columns(backend, columns):
    drops = [f"DROP COLUMN {column}" for column in columns]
    for drop in drops if backend.store_name == "sqlite" else [", ".join(drops)]:
        bulk.sql(backend, f"ALTER TABLE rb_tasks_{backend.settings.namespace} {drop}")
    backend.close()


def as_the_first_release_left_it(backend):
    without_side_tables(backend)
    without_search_indexes(backend)
    _without_columns(backend, _SINCE_FORMAT_1)


def as_the_second_release_left_it(backend):
    table = f"rb_tasks_{backend.settings.namespace}"
    bulk.sql(backend, f"UPDATE {table} SET facts_token = token WHERE facts_first_token IS NOT NULL")
    without_search_indexes(backend, "ix_root_")
    _without_columns(backend, [name for name in _SINCE_FORMAT_1 if name not in _NEW_IN_FORMAT_2])
