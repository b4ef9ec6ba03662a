"""Which workers live, which tasks are lost, and what waits in spools."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from result_backends._engine.engine import Engine
from result_backends._runs.leases import USUAL_LEASE, leases_of, living
from result_backends._runtime import clock
from result_backends._search.walking import batched
from result_backends._upkeep.roster import Roster
from result_backends.errors import ConfigurationError

_OPERATION = "metrics"


class Spooled(NamedTuple):
    """Says how many results wait in spools, and for how many seconds the oldest has."""

    results: int = 0
    age: float = 0.0


class Workers(NamedTuple):
    alive: int
    lost: int
    #: The tasks whose lease has lapsed, by the label of their name.
    lost_tasks: Counter[str]
    #: What the living workers last said of their spools.
    spooled: Spooled


def read_workers(engine: Engine, leased: Mapping[str, str]) -> Workers:
    """Read the roster, and the leases of the tasks that a census found running.

    Those are checked anew each time, since a census may be minutes old, and just after an outage
    every lease has lapsed.
    """
    members = Roster(engine, USUAL_LEASE).members()
    holders, lost_tasks = set(members), Counter[str]()
    for task_ids in batched(leased):
        heads = engine.read_many(task_ids, _OPERATION, heads=True, fresh=True)
        for task_id, lease in leases_of(engine, _OPERATION, heads.values()).items():
            lost_tasks[leased[task_id]] += not lease.live
            if (run := heads[task_id].run) and run.holder:
                holders.add(run.holder)
    # A worker's advisory leases have the negative of its name.
    alive = set(map(abs, living(engine, _OPERATION, holders)))
    lost = set(map(abs, holders)) - alive
    # Workers that share a spool see the same oldest entry, and so it is counted once.
    spools: dict[int, int] = {}
    for holder, member in members.items():
        if holder in alive and (since := member.backlog_since):
            spools[since] = max(member.backlog, spools.get(since, 0))
    age = max(0, clock.now() - min(spools)) / 1e6 if spools else 0.0
    return Workers(len(alive), len(lost), lost_tasks, Spooled(sum(spools.values()), age))


def read_local_spool(engine: Engine) -> Spooled:
    """Count what waits for this store on this machine. It asks nothing of the store."""
    from result_backends._spool.locating import folder_of

    try:
        backlog = folder_of(engine).count()
    except ConfigurationError:  # there is no place for a spool
        return Spooled()
    return Spooled(backlog.entries, backlog.age or 0.0)
