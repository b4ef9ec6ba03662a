"""Resuming under Celery's first message protocol, in which a chain is made of links."""

from celery import chain, chord

from tests.support.pipelines import Pipelines


def test_a_chain_in_a_chord_is_resumed(shared_server, tmp_path):
    server = shared_server("redis")
    with Pipelines(tmp_path, server.url(), server, task_protocol=1) as fleet:
        fleet.know("step")
        fleet.worker()
        first = fleet.step("a", then="fail").set(task_id=tmp_path.name)
        result = chord([chain(first, fleet.step("b")), fleet.step("c")], fleet.step("d")).delay()
        fleet.until(first, "FAILURE")
        fleet.open("mended")
        assert fleet.retry(first.id) == [None]
        # Celery's workers drop a member's index from such a message, and with it the order.
        assert sorted(fleet.until(result, "SUCCESS").result) == ["a", "c"]
