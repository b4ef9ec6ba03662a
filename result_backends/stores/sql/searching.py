"""Searches and tallies, and the table that finds tasks by their tags."""

from __future__ import annotations

import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic, sleep
from typing import Any, TypeVar

import sqlalchemy as sa

from result_backends._model import FAILURE, Change, RequiredTags, facts_of, position
from result_backends._model.search import (
    SAMPLE_MODULUS,
    Field,
    Found,
    Search,
    Tally,
    as_glob,
    found_of,
)
from result_backends.events import logger
from result_backends.stores._shared.naming import escape
from result_backends.stores.sql.altering import TableInUse
from result_backends.stores.sql.compiling import (
    ALL_FACT_COLUMNS,
    EMPTY,
    NO_FACT_COLUMNS,
    Builder,
    Statement,
    compiled,
    series,
    value,
)
from result_backends.stores.sql.database import Attempt, Database
from result_backends.stores.sql.rows import records_of, text_of
from result_backends.stores.sql.schema import ERROR_KEY, search_indexes, tags_table
from result_backends.stores.sql.side_tables import NeedsMigration, SideTable
from result_backends.stores.sql.statements import Statements
from result_backends.stores.sql.upgrading import NoFacts, index_names

T = TypeVar("T")
#: A tag, and its task's ``created_at``.
_Tag = tuple[str, int]

_ZERO: Any = sa.literal_column("0")
_EXACT = "state", "name", "worker", "queue"
#: Seconds for which a process that cannot use the tags' table writes without it.
_TAG_AGAIN_AFTER = 1.0
_REPAIR_BATCH = 500


class SearchStatements(Builder):
    """A search's *shape* is the names of its filters, and these words:

    ``nameless``, ``described``, ``undescribed`` and ``failures`` for such filters, ``facts`` if
    the table has their columns, and ``indexed`` if it has their indexes.
    """

    def __init__(self, namespace: str, dialect: sa.Dialect, schema: str | None) -> None:
        super().__init__(namespace, dialect, schema)
        self.tags = tags_table(self.tasks, namespace, self.family)

    def _ordered(self, shape: frozenset[str]) -> Any:
        """The columns of the table whose index gives the order."""
        return (self.tags if "tag" in shape else self.tasks).c

    def _filtered(self, select: Any, shape: frozenset[str]) -> Any:
        c, order = self.tasks.c, self._ordered(shape)
        like = "GLOB" if self.family == "sqlite" else "LIKE"
        # As text, since SQLite uses a partial index only where it can see that it applies.
        failed = c.state == sa.literal_column(f"'{FAILURE}'")
        error_key = c.error_type if self._mysql else sa.literal_column(ERROR_KEY, sa.Text)
        tests = {
            **{field: c[field] == value(field, c[field]) for field in _EXACT},
            "failures": failed,
            "nameless": c.name.is_(None),
            "name_like": c.name.bool_op(like)(value("name_like", c.name)),
            "updated_since": c.updated_at >= value("updated_since"),
            "updated_until": c.updated_at < value("updated_until"),
            "error_type": error_key == value("error_type", c.error_type),
            "described": c.facts_token == c.token,
            "undescribed": sa.or_(c.facts_token.is_(None), c.facts_token != c.token),
            "sample": c.created_at % sa.literal_column(str(SAMPLE_MODULUS)) % value("sample")
            == _ZERO,
        }
        select = select.where(
            order.created_at >= value("since"),
            order.created_at <= value("latest"),
            sa.or_(order.created_at < value("latest"), order.task_id < value("below", c.task_id)),
            *(tests[word] for word in sorted(shape & tests.keys())),
        )
        if {"undescribed", "indexed"} <= shape:
            unknown = c.error_type.is_(None) if self._mysql else error_key == sa.text("' '")
            select = select.where(failed, unknown)
        if "tag" in shape:
            own = (order.task_id == c.task_id) & (order.created_at == c.created_at)
            select = select.select_from(self.tags.join(self.tasks, own))
            return select.where(order.tag == value("tag", order.tag))
        if self._mysql and "name" in shape:
            select = select.where(sa.column("name_crc") == sa.func.crc32(value("name", c.name)))
        return select

    def _with_hint(self, select: Any, shape: frozenset[str]) -> Any:
        """Left to choose, MariaDB reaches a deep page of a common value from the very top."""
        if "tag" in shape:
            return select.with_hint(self.tags, f"FORCE INDEX (ix_tag_{self.tags.name})", "mysql")
        kinds = {"state": "state", "states": "state", "failures": "state", "name": "name"}
        if "indexed" in shape:
            kinds |= {"worker": "worker", "queue": "queue"}
            if shape & {"error_type", "undescribed"}:
                kinds |= {"failures": "error", "undescribed": "error"}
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
        facts = ALL_FACT_COLUMNS if "facts" in shape else NO_FACT_COLUMNS
        select, order = self._select(heads, facts), self._ordered(shape)
        if "sample" in shape:
            select = select.with_only_columns(*self._fields(sa.null(), facts))
        select = self._filtered(select, shape)
        if self._mysql:
            select = self._with_hint(select, shape)
        return self._limited(select.order_by(order.created_at.desc(), order.task_id.desc()))

    @compiled
    def tally(self, shape: frozenset[str], by: tuple[Field, ...], step: int, states: int) -> Any:
        c, f = self.tasks.c, sa.func
        keys: list[Any] = [
            c[field] if field == "state" else f.coalesce(c[field], EMPTY) for field in by
        ]
        if step:
            keys.append(c.created_at - c.created_at % sa.literal_column(f"{step:d}"))
        totals = f.count(), f.min(c.updated_at), f.max(c.updated_at), f.max(c.created_at)
        select = self._filtered(sa.select(*keys, *totals).where(self._live), shape).group_by(*keys)
        return select.where(c.state.in_(series("s", states, c.state))) if states else select

    @compiled
    def owners(self, length: int) -> Any:
        """Select these tasks, each once for every row that it has in the tags' table."""
        c, tags = self.tasks.c, self.tags.c
        select = sa.select(c.task_id, c.token, c.created_at, tags.tag, tags.created_at)
        joined = self.tasks.outerjoin(self.tags, tags.task_id == c.task_id)
        return select.select_from(joined).where(self._among(c.task_id, length))

    @compiled
    def unindexed(self) -> Any:
        """Select the ids past ``after`` whose tags have no rows in their table."""
        c = self.tasks.c
        indexed = sa.exists().where(self.tags.c.task_id == c.task_id)
        tagged = c.facts_first_token == c.first_token, c.tags != sa.literal_column("'[]'")
        select = sa.select(c.task_id).where(
            c.task_id > value("after", c.task_id), *tagged, ~indexed
        )
        return self._limited(select.order_by(c.task_id))

    @compiled
    def untag(self, length: int) -> Any:
        return sa.delete(self.tags).where(self._among(self.tags.c.task_id, length))

    @compiled
    def tag(self) -> Any:
        return sa.insert(self.tags).values({c.name: value(c.name, c) for c in self.tags.c}).inline()


class SQLFinder:
    """``attempt`` creates the tasks' table if it is missing, and may raise ``NoFacts``."""

    def __init__(self, database: Database, attempt: Attempt, tasks: Statements) -> None:
        self._database = database
        self._attempt = attempt
        self._tasks = tasks
        self._sql = SearchStatements(database.settings.namespace, tasks.dialect, tasks.tasks.schema)
        self.side = SideTable(database, attempt, self._sql, self._sql.tags, "tags need")
        self._is_indexed = False
        self._lacks_table_until = 0.0

    def _indexed(self) -> bool:
        """If so, this release made the table, or ``migrate`` has described its older records."""
        if not self._is_indexed:
            wanted = search_indexes(self._tasks.tasks.name, self._tasks.family)
            there = self._database.read(self._attempt, index_names, self._tasks)
            self._is_indexed = wanted.keys() <= set(there)
        return self._is_indexed

    def _rows(self, search: Search, build: Callable[[frozenset[str]], Statement]) -> Sequence[Any]:
        values = {name: each for name, each in search._asdict().items() if each is not None}
        shape = {*values} - {"limit", "since", "until", "below", "described"}
        for name, instead, word in ("name", "", "nameless"), ("state", FAILURE, "failures"):
            if values.get(name) == instead:
                shape ^= {name, word}
        if self._tasks.has_facts:
            shape.add("facts")
            if search.described is not None:
                shape.add("described" if search.described else "undescribed")
                shape.update(["indexed"] * self._indexed())
        elif search.described or search.tag is not None:
            return []
        if search.name_like:
            like = re.sub(r"[\\%_]", r"\\\g<0>", search.name_like).replace("*", "%")
            values["name_like"] = (
                as_glob(search.name_like) if self._sql.family == "sqlite" else like
            )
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
        try:
            database, statement = self._database, build(frozenset(shape))
            return database.read(self._attempt, database.planned_rows, statement, values)
        except NoFacts:
            return self._rows(search, build)
        except Exception as exc:
            self.side.raise_unless_missing(exc)
            return []  # nothing has been tagged

    def find(self, search: Search, heads: bool) -> Found:
        states = len(search.states or ())
        records = records_of(self._rows(search, lambda shape: self._sql.page(shape, heads, states)))
        if states:
            records = heapq.nlargest(search.limit, records, key=position)
        return found_of(records, search.limit)

    def tally(self, search: Search, by: Sequence[Field], step: int) -> list[Tally]:
        states = len(search.states or ())
        rows = self._rows(search, lambda shape: self._sql.tally(shape, tuple(by), step, states))
        return [
            Tally((*map(text_of, row[: len(by)]), int(row[len(by)]) if step else 0), *row[-4:])
            for row in rows
        ]

    def tagging(self, attempt: Attempt, changes: Sequence[Change]) -> Attempt:
        """An attempt at these writes, which replaces their tags' rows in the same transaction."""
        given = {c.record.token: facts_of(c.record).tags for c in changes}
        task_ids = [c.record.task_id for c in changes if given[c.record.token] is not None]
        required = any(type(tags) is RequiredTags for tags in given.values())

        def replace(cursor: Any) -> None:
            length, keys = self._sql.keys(task_ids)
            wanted: dict[str, set[_Tag]] = {}
            stored = defaultdict[str, set[_Tag]](set)
            for key, token, created_at, tag, at in self._sql.owners(length).rows(cursor, keys):
                if (tags := given.get(token)) is not None:
                    if (task_id := text_of(key)) not in wanted:
                        wanted[task_id] = {(each, created_at) for each in tags}
                    if tag is not None:
                        stored[task_id].add((text_of(tag), at))
            # MySQL's DELETE locks the gaps between rows too, where inserts would then deadlock.
            changed = {key: rows for key, rows in wanted.items() if rows != stored[key]}
            self._replace_tags(cursor, [key for key in changed if stored[key]], changed)

        def if_possible(work: Callable[..., T], *args: Any) -> T:
            if required or self._lacks_table_until < monotonic():
                try:
                    return self.side.followed_by(attempt, replace)(work, *args)
                except (NeedsMigration, TableInUse) as exc:
                    if required:
                        raise
                    if not self._lacks_table_until:
                        logger.warning("searches by tag will miss tasks until 'migrate': %s", exc)
                    self._lacks_table_until = monotonic() + _TAG_AGAIN_AFTER
            return attempt(work, *args)

        return if_possible

    def _replace_tags(self, cursor: Any, old: Sequence[str], new: Mapping[str, set[_Tag]]) -> None:
        """Remove the rows of the ``old`` ids, and add the ``new`` ones."""
        if old:
            length, keys = self._sql.keys(old)
            self._sql.untag(length).run(cursor, keys)
        rows = [
            {"task_id": escape(task_id), "tag": escape(tag), "created_at": created_at}
            for task_id, tags in new.items()
            for tag, created_at in tags
        ]
        if rows:
            self._sql.tag().run_many(cursor, rows)

    def index_missed_tags(self) -> None:
        """Enter the tags that were written while their table could not be used."""
        if self._index_missed_tags():
            sleep(_TAG_AGAIN_AFTER)  # by then every writer has found the table
            self._index_missed_tags()

    def _index_missed_tags(self) -> bool:
        """Return whether there were any."""

        def index(cursor: Any, task_ids: Sequence[str]) -> None:
            length, keys = self._sql.keys(task_ids)
            locked = self._tasks.lock(length, ALL_FACT_COLUMNS).rows(cursor, keys)
            records = records_of([(*row[:3], b"", *row[4:-2]) for row in locked])
            new = {r.task_id: {(t, r.created_at) for t in facts_of(r).tags or ()} for r in records}
            self._replace_tags(cursor, task_ids, new)

        def batch(cursor: Any, after: str) -> list[str]:
            values = {"after": escape(after), "most": _REPAIR_BATCH}
            task_ids = [text_of(key) for (key,) in self._sql.unindexed().rows(cursor, values)]
            if task_ids:
                self._database.atomically(cursor, partial(index, cursor, task_ids))
            return task_ids

        after = ""
        while task_ids := self.side.attempt(batch, after):
            after = task_ids[-1]
        return bool(after)
