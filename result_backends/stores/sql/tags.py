"""The table that finds tasks by their tags."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from result_backends.stores._shared.naming import escape
from result_backends.stores.sql.schema import text_of
from result_backends.stores.sql.statements import Statements

#: A tag, and its task's ``created_at``.
_Row = tuple[str, int]


def index_tags(sql: Statements, cursor: Any, tags: Mapping[str, Sequence[str]]) -> None:
    """Give each of these tasks a row for each tag, in a transaction that has locked the tasks."""
    length, keys = sql.keys(list(tags))
    wanted: dict[str, set[_Row]] = {}
    stored = defaultdict[str, set[_Row]](set)
    for key, created_at, tag, tagged_at in sql.tag_rows(length).rows(cursor, keys):
        if (task_id := text_of(key)) not in wanted:
            wanted[task_id] = {(each, created_at) for each in tags[task_id]}
        if tag is not None:
            stored[task_id].add((text_of(tag), tagged_at))
    changed = [task_id for task_id in wanted if wanted[task_id] != stored[task_id]]
    # MySQL's DELETE locks the gaps between rows too, where inserts would then deadlock.
    if outdated := [task_id for task_id in changed if stored[task_id]]:
        length, keys = sql.keys(outdated)
        sql.delete(sql.tags, length).run(cursor, keys)
    rows = [
        {"task_id": escape(task_id), "tag": escape(tag), "created_at": created_at}
        for task_id in changed
        for tag, created_at in wanted[task_id]
    ]
    if rows:
        sql.tag().run_many(cursor, rows)
