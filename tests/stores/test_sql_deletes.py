"""An operator's delete takes a task's rows off a SQL server, however many others have expired."""

from unittest.mock import patch

import pytest

from result_backends import Write
from result_backends._actions import actions, targets
from result_backends.testing.contract.helpers import expired


@pytest.mark.parametrize("store", ["sqlite", "postgresql", "mariadb"])
def test_a_delete_does_not_wait_behind_expired_rows(store, url_of, opened):
    backend = opened(url_of(store))
    backend.mark_as_started("t", tags=["private"])
    backend.emit("t", "private")
    backend.store_many(Write(f"old{n}", None, "SUCCESS", expires=0.01) for n in range(3))
    expired(backend, "old2")
    engine = backend.rb_engine
    with patch.object(actions, "STEP", 0):  # a purge that does not get as far as this task
        before = engine.store.count_expired()
        outcomes = list(actions.Operator(engine).forget(targets.named(engine, ["t"])))
    assert outcomes == [("t", None)]
    assert engine.store.count_expired() <= before
