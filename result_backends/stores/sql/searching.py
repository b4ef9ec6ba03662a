"""Searches and tallies."""

from __future__ import annotations

import heapq
import re
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from result_backends._migrations.sql import is_valid, stored
from result_backends._model import FAILURE, OPTIONAL_FIELDS, position
from result_backends._model.record import NOT_SENT
from result_backends._model.search import (
    SAMPLE_MODULUS,
    TIMING_FIELDS,
    Field,
    Found,
    Search,
    Tally,
    TextMatch,
    as_glob,
    found_of,
)
from result_backends.stores._shared.naming import escape
from result_backends.stores.sql.compiling import (
    Builder,
    Statement,
    compiled,
    literal,
    series,
    value,
)
from result_backends.stores.sql.past import run_part
from result_backends.stores.sql.rows import records_of
from result_backends.stores.sql.schema import ERROR_KEY, text_of
from result_backends.stores.sql.tables import Tables

#: A filter that has this value needs a test of its own, which has this name.
_SPECIAL_VALUES = [
    ("name", "", "nameless"),
    ("state", FAILURE, "failures"),
    ("error_type", "", "no_error_type"),
]
#: The indexes that serve these filters, and those that only a table with search indexes has.
_INDEXES = {"state": "state", "states": "state", "failures": "state", "name": "name"}
_SEARCH_INDEXES = {"worker": "worker", "queue": "queue", "error_type": "error"}


class SearchStatements(Builder):
    """Builds searches. A *shape* has the names of the tests, and may have the word ``indexed``."""

    def _ordered(self, shape: frozenset[str]) -> Any:
        """Return the columns of the table whose index gives the order."""
        return (self.tags if "tag" in shape else self.tasks).c

    def _text(self, field: str) -> Any:
        """Return a field's text, which is empty if the record has none."""
        column = stored(self.tasks, field) if field in OPTIONAL_FIELDS else self.tasks.c[field]
        return column if field == "state" else sa.func.coalesce(column, literal(""))

    def _tests(self) -> dict[str, Any]:
        c = self.tasks.c
        like = "GLOB" if self.family == "sqlite" else "LIKE"
        error_key = (
            c.error_type if self.family == "mysql" else sa.literal_column(ERROR_KEY, sa.Text)
        )
        # With a name of its own, since a search by tag also joins that table.
        tags = self.tags.alias("own_tags").c
        is_tagged = sa.exists().where(
            tags.task_id == c.task_id,
            tags.created_at == c.created_at,
            tags.tag.in_(series("text_tag", 2, tags.tag)),
        )
        keys = {"worker": c.worker, "queue": c.queue, "error_type": error_key}
        return {
            **{field: c[field] == value(field, c[field]) for field in ("state", "name")},
            **{
                field: (key == value(field, c[field])) & is_valid(self.tasks, field)
                for field, key in keys.items()
            },
            # SQLite uses a partial index only where the text shows that it applies.
            "failures": c.state == literal(FAILURE),
            "own_failures": sa.or_(
                c.state != literal(FAILURE),
                self._text("worker") != literal(""),
                run_part(self._text("run"), "series") != literal(f"{NOT_SENT:016x}"),
            ),
            "nameless": c.name.is_(None),
            "no_error_type": self._text("error_type") == literal(""),
            "name_like": c.name.bool_op(like)(value("name_like", c.name)),
            "text": sa.or_(
                c.name.bool_op(like)(value("text_name", c.name)),
                c.task_id.bool_op(like)(value("text_id", c.task_id)),
                stored(self.tasks, "tags").is_not(None) & is_tagged,
            ),
            "updated_since": c.updated_at >= value("updated_since"),
            "updated_until": c.updated_at < value("updated_until"),
            "sample": c.created_at % literal(SAMPLE_MODULUS) % value("sample") == literal(0),
        }

    def _filtered(self, select: Any, shape: frozenset[str]) -> Any:
        c, order, tests = self.tasks.c, self._ordered(shape), self._tests()
        select = select.where(
            order.created_at >= value("since"),
            order.created_at <= value("latest"),
            sa.or_(order.created_at < value("latest"), order.task_id < value("below", c.task_id)),
            *(tests[word] for word in sorted(shape & tests.keys())),
        )
        if "tag" in shape:
            # A write without tags that replaces the whole record leaves the old tags' rows.
            own = (order.task_id == c.task_id) & (order.created_at == c.created_at)
            select = select.select_from(self.tags.join(self.tasks, own))
            has_tags = stored(self.tasks, "tags").is_not(None)
            return select.where(order.tag == value("tag", order.tag), has_tags)
        if self.family == "mysql" and "name" in shape:
            select = select.where(sa.column("name_crc") == sa.func.crc32(value("name", c.name)))
        return select

    def _with_hint(self, select: Any, shape: frozenset[str]) -> Any:
        """Name the indexes to use, or MariaDB reaches a deep page from the very top."""
        if "tag" in shape:
            return select.with_hint(self.tags, f"FORCE INDEX (ix_tag_{self.tags.name})", "mysql")
        kinds = _INDEXES | _SEARCH_INDEXES if "indexed" in shape else _INDEXES
        if {"indexed", "error_type"} <= shape:
            shape -= {"failures"}
        chosen = sorted({kinds[word] for word in shape & kinds.keys()}) or ["created"]
        indexes = ", ".join(f"ix_{kind}_{self.tasks.name}" for kind in chosen)
        return select.with_hint(self.tasks, f"FORCE INDEX ({indexes})")

    @compiled
    def page(self, shape: frozenset[str], heads: bool, states: int) -> Any:
        """Select a page. For several ``states`` it is a page of each, from one snapshot."""
        if not states:
            return self._page(shape, heads)
        state = self.tasks.c.state
        pages = [
            self._page(shape, heads).where(state == each) for each in series("s", states, state)
        ]
        if self.family == "sqlite":  # which allows no LIMIT in a union's own parts
            pages = [sa.select(each.subquery()) for each in pages]
        return sa.union_all(*pages)

    def _page(self, shape: frozenset[str], heads: bool) -> Any:
        select, order = self._select(heads), self._ordered(shape)
        if "sample" in shape:
            select = select.with_only_columns(*self.record_columns(sa.null(), TIMING_FIELDS))
        select = self._filtered(select, shape)
        if self.family == "mysql":
            select = self._with_hint(select, shape)
        return self._limited(select.order_by(order.created_at.desc(), order.task_id.desc()))

    @compiled
    def workflow(self) -> Any:
        c = self.tasks.c
        return sa.select(c.task_id).where(c.root_id == value("root_id", c.root_id))

    @compiled
    def tally(self, shape: frozenset[str], by: tuple[Field, ...], step: int, states: int) -> Any:
        c, f = self.tasks.c, sa.func
        keys = [self._text(field) for field in by]
        if step:
            at = c.updated_at if "steps_of_updates" in shape else c.created_at
            keys.append(at - at % literal(step))
        ends = f.min(c.updated_at), f.max(c.updated_at), f.max(c.created_at), f.min(c.created_at)
        select = sa.select(*keys, f.count(), *ends).where(self.live)
        select = self._filtered(select, shape).group_by(*keys)
        return select.where(c.state.in_(series("s", states, c.state))) if states else select


class SQLFinder:
    """Runs searches on the server. ``Finder`` says what each method does."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        sql = tables.sql
        self._sql = SearchStatements(sql.namespace, sql.dialect, sql.tasks.schema)
        self._is_indexed = False

    def _has_search_indexes(self) -> bool:
        if not self._is_indexed:
            tasks, tables = self._sql.tasks, self._tables
            there = tables.read(tables.database.index_names, self._sql.name_of(tasks))
            self._is_indexed = all(
                f"ix_{k}_{tasks.name}" in there for k in _SEARCH_INDEXES.values()
            )
        return self._is_indexed

    def _pattern(self, pattern: str) -> str:
        """Return a pattern whose only wildcard is ``*`` as this database spells it."""
        if self._sql.family == "sqlite":
            return as_glob(pattern)
        return re.sub(r"[\\%_]", r"\\\g<0>", pattern).replace("*", "%")

    def _rows(self, search: Search, build: Callable[[frozenset[str]], Statement]) -> Sequence[Any]:
        values = {name: each for name, each in search._asdict().items() if each is not None}
        shape = {*values} - {"limit", "since", "until", "below"}
        shape -= {flag for flag in ("steps_of_updates", "own_failures") if not values[flag]}
        for name, special, test in _SPECIAL_VALUES:
            if values.get(name) == special:
                shape ^= {name, test}
        # MySQL refuses a hint that names a missing index.
        may_hint = self._sql.family == "mysql" and shape & _SEARCH_INDEXES.keys()
        if may_hint and self._has_search_indexes():
            shape.add("indexed")
        if search.name_like:
            values["name_like"] = self._pattern(search.name_like)
        if search.text:
            name_like, id_like, tags = TextMatch.of(search.text)
            values |= {"text_name": self._pattern(name_like), "text_id": self._pattern(id_like)}
            values |= {f"text_tag{index}": tag for index, tag in enumerate(tags)}
        latest, below = min(search.below or (2**62, ""), (values.get("until", 2**62), ""))
        values |= {
            "since": search.since or 0,
            "latest": latest,
            "below": below,
            "most": search.limit,
            **{f"s{index}": state for index, state in enumerate(search.states or ())},
        }
        values.pop("states", None)
        values = {
            name: escape(each) if isinstance(each, str) else each for name, each in values.items()
        }
        return self._tables.rows(build(frozenset(shape)), values)

    def find(self, search: Search, heads: bool) -> Found:
        states = len(search.states or ())
        records = records_of(self._rows(search, lambda shape: self._sql.page(shape, heads, states)))
        if states:
            records = heapq.nlargest(search.limit, records, key=position)
        return found_of(records, search.limit)

    def workflow(self, root_id: str) -> list[str]:
        """Return the ids of the rows with this root."""
        rows = self._tables.rows(self._sql.workflow(), {"root_id": escape(root_id)})
        return [text_of(key) for (key,) in rows]

    def tally(self, search: Search, by: Sequence[Field], step: int) -> list[Tally]:
        states = len(search.states or ())
        rows = self._rows(search, lambda shape: self._sql.tally(shape, tuple(by), step, states))
        return [
            Tally((*map(text_of, row[: len(by)]), int(row[len(by)]) if step else 0), *row[-5:])
            for row in rows
        ]
