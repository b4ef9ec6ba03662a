"""A store does to every change exactly what ``Change.apply`` says."""

from __future__ import annotations

import random

import pytest

from result_backends._engine import changes
from result_backends._engine.batches import write_batches
from result_backends._model import (
    DELETED,
    FAILURE,
    OPTIONAL_FIELDS,
    READY_STATES,
    Change,
    Record,
    RunInfo,
    new_record,
)
from result_backends._model.past import run_marks
from result_backends.backend import Backend

_IDS = [f"t{n}" for n in range(4)]
_STATES = ["PENDING", "STARTED", "STARTED", "RETRY", "PROGRESS", "SUCCESS", FAILURE, FAILURE]
_TEXTS = [None, None, "a", "é\0'$x", "w" * 100]
#: They differ in their first and last bytes, and some are past what a double can hold.
_NUMBERS = [1, 2, 2**62 + 1, 2**62 + 2]
_STEPS = 160


def _random_run(rng: random.Random) -> RunInfo | None:
    if rng.random() < 0.3:
        return None
    run_id, series = rng.choice(_NUMBERS), rng.choice(_NUMBERS[1:3])
    attempt, seq = rng.choice([1, 2, 200, 2**31 - 1]), rng.choice([1, 2, 128, 256, 2**41 + 1])
    lease, holder = rng.choice([0, 2_592_000_000]), rng.choice([0, 2**63 - 1])
    return RunInfo(run_id, series, attempt, seq, lease, holder, rng.random() < 0.3)


def _random_record(rng: random.Random, task_id: str, whole: bool) -> Record:
    state, payload = rng.choice(_STATES), b"rb1 json - value 2\n%d" % rng.randrange(10, 99)
    record = new_record(task_id, state, payload, 600, rng.choice(_TEXTS))
    record = record._replace(updated_at=record.updated_at + rng.choice([0, 0, -(10**7)]))
    if not whole or rng.random() < 0.25:
        return record
    fields = {
        "tags": rng.choice([None, None, (), ("a",), ("é\0", "b" * 100)]),
        "worker": rng.choice(_TEXTS),
        "queue": rng.choice(_TEXTS),
        "attempt": rng.choice([None, 1, 300]),
        "error_type": rng.choice([None, "KeyError"]) if state == FAILURE else None,
        "run_started_at": rng.choice([None, record.created_at]),
        "root_id": rng.choice([*_TEXTS, "r" * 255]),
        "parent_id": rng.choice(_TEXTS),
        "run": _random_run(rng),
        "provisional": state == FAILURE and rng.random() < 0.5,
        "past": rng.choice([None, None, None, run_marks(_random_run(rng)) or None]),
        "first_made_at": rng.choice([None, record.created_at + 7]),
        "made_at": rng.choice([None, record.created_at + 7]),
    }
    assert set(fields) == set(OPTIONAL_FIELDS), "each optional field needs some values here"
    return record._replace(**fields)  # type: ignore[arg-type]


def _random_change(rng: random.Random, task_id: str, stored: Record | None, whole: bool) -> Change:
    never = rng.choice([frozenset(), frozenset({FAILURE}), READY_STATES])
    change = Change(_random_record(rng, task_id, whole), 600, never, durable=rng.random() < 0.5)
    token = stored.token if stored and rng.random() < 0.7 else 7
    run_id = stored.run.id if stored and stored.run and rng.random() < 0.7 else _NUMBERS[0]
    return rng.choice(
        [
            *[change] * 5,
            change._replace(only=frozenset(rng.sample(_STATES, 3)), create=rng.random() < 0.5),
            change._replace(only=frozenset()),
            change._replace(before=stored.updated_at + rng.randrange(2) if stored else 1),
            change._replace(verbatim=True),
            change._replace(if_token=token, create=False, verbatim=rng.random() < 0.5),
            *[change._replace(if_run=run_id, create=False)] * whole,
            *[change._replace(if_token=token)] * whole,
            *[changes.sparing(change, DELETED)] * whole,
            *[changes.sparing(change, DELETED)._replace(only=frozenset())] * whole,
            *[changes.deleting(task_id, stored and stored._replace(token=token), lasts=True)]
            * (whole and not (stored and stored.state == DELETED)),
            *[changes.deleting(task_id, None, lasts=True)] * whole,
        ]
    )


class ChangeContract:
    @pytest.mark.parametrize("batch_size", [1, 3])
    def test_random_changes_do_what_apply_says(self, backend: Backend, batch_size: int) -> None:
        store, rng = backend.rb_engine.store, random.Random(batch_size)
        whole, model = store.traits.whole_records, dict[str, Record]()
        compared = slice(None if whole else Record._fields.index("source"))
        sent: list[Change] = []
        for _ in range(_STEPS):
            ids = rng.sample(_IDS, batch_size)
            batch = [_random_change(rng, each, model.get(each), whole) for each in ids]
            if copies := [c for c in sent[-12:] if c.record.task_id == ids[0] and whole]:
                batch[0] = rng.choice([batch[0], batch[0], rng.choice(copies)])
            expected = [change.apply(model.get(change.record.task_id)) for change in batch]
            for indexes in write_batches(store, batch):
                accepted = store.write([batch[index] for index in indexes])
                assert list(accepted) == [expected[i] is not None for i in indexes], (batch, model)
            model |= {record.task_id: record for record in expected if record}
            sent += batch
            for heads in False, True:
                found = backend.rb_engine.read_many(ids, "get_many", heads=heads, fresh=True)
                found |= {each.task_id: each for i in ids for each in store.tombstones([i])}
                assert {k: r._replace(source=None)[compared] for k, r in found.items()} == {
                    each: model[each][compared] for each in ids if each in model
                }, batch
