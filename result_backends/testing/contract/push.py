"""Push. Waits also poll, so only a look at the subscription itself shows whether it works."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

import pytest

from result_backends._engine.store import Subscription
from result_backends.backend import Backend
from result_backends.errors import UnsupportedOperation
from result_backends.meta import Write
from result_backends.testing.contract.helpers import eventually, needs, opener

_IDS = ["t", "T", " t ", "作业 *"]
#: Seconds without a message, after which none is taken to be on its way.
_QUIET = 0.2
_LONGEST_DELAY = 8


def _hear(subscription: Subscription, task_ids: list[str]) -> set[str]:
    """Return what is announced until all of ``task_ids`` have been."""
    heard: set[str] = set()

    def all_were_announced() -> bool:
        heard.update(subscription.poll(0.05))
        return heard >= set(task_ids)

    eventually(all_were_announced, _LONGEST_DELAY)
    return heard


@contextmanager
def _listening(backend: Backend) -> Iterator[Subscription]:
    """Open a subscription to ``_IDS`` that has taken effect, and has nothing left to say."""
    needs(backend, "push")
    subscribe = backend.rb_engine.store.push
    assert subscribe is not None
    try:
        subscription = subscribe()
    except UnsupportedOperation as exc:
        pytest.skip(str(exc))
    with closing(subscription):
        subscription.add(_IDS)
        _hear(subscription, _IDS)
        eventually(lambda: not subscription.poll(_QUIET), _LONGEST_DELAY)
        yield subscription


class PushContract:
    def test_each_write_to_a_subscribed_id_is_announced(self, backend: Backend) -> None:
        with _listening(backend) as subscription:
            backend.mark_as_done("not subscribed")
            backend.mark_as_started("t")
            assert _hear(subscription, ["t"]) == {"t"}
            backend.store_many(Write(task_id, 1, "SUCCESS") for task_id in _IDS)
            assert _hear(subscription, _IDS) == set(_IDS)

    def test_a_removed_id_is_no_longer_announced(self, backend: Backend) -> None:
        with _listening(backend) as subscription:
            subscription.remove(["T"])

            def only_the_other_is_heard() -> bool:
                backend.mark_as_started("T")
                backend.mark_as_started("t")
                return _hear(subscription, ["t"]) == {"t"}

            eventually(only_the_other_is_heard, _LONGEST_DELAY)

    def test_another_backends_write_is_announced(
        self, backend: Backend, request: pytest.FixtureRequest
    ) -> None:
        with _listening(backend) as subscription:
            opener(request)().mark_as_done("t")
            assert _hear(subscription, ["t"]) == {"t"}
