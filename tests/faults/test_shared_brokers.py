"""The relay on a broker that other apps use too, that fills up, or whose reader dies."""

import random
from unittest.mock import patch

import pytest
from celery import chord

from result_backends._engine import changes
from result_backends._spool import spool_of
from result_backends.integrations.celery import redis_broker
from result_backends.testing.contract.helpers import eventually
from tests.support.fleets import PATIENCE, fleet_of
from tests.support.outages import in_relay, relay_of, server
from tests.support.servers import Redis
from tests.support.spools import no_background_replay

__all__ = ["fleet_of", "server"]


def test_a_chords_callback_is_sent_by_a_worker_of_its_own_app(fleet_of, server):
    own = fleet_of(server.url(), task_default_queue="own")
    broker = {key: value for key, value in own.config.items() if key.startswith("broker")}
    worker = own.worker(concurrency=1)
    result = chord([own.step("a", gate="go")], own.step("callback")).delay()
    member = result.parent.results[0]
    own.until(member, "STARTED")
    with server.killed():
        own.open("go")
        eventually(lambda: "succeeded" in worker.log() and in_relay(own, "entries"), PATIENCE)
        assert worker.stop_as_kubernetes_does()
    fleet_of(server.url(), task_default_queue="other", **broker).worker(concurrency=1)
    own.until(member, "SUCCESS")
    own.worker(concurrency=1)
    assert own.until(result, "SUCCESS").queue == "own"


def copy_to_the_broker(fleet, task_id, value):
    engine = fleet.store.rb_engine
    spool = spool_of(engine)
    (file,) = spool.folder.put([changes.state(engine, task_id, value, "SUCCESS")])
    is_taken = relay_of(fleet).send_entries(list(spool.parcels_of([file])))
    spool.folder.remove(file)
    return is_taken


@pytest.mark.parametrize("size", [20_000, 200_000])
def test_copies_never_fill_a_redis_broker(fleet_of, url_of, own_server, size):
    with no_background_replay():
        fleet = fleet_of(url_of("sqlite"), own_server(Redis("--maxmemory", "6mb")))
        value, taken = random.Random(0).randbytes(size), []
        while copy_to_the_broker(fleet, task_id := str(len(taken)), value):
            taken.append(task_id)
        assert fleet.step("a").delay()
        relay = relay_of(fleet)
        relay.drain(None)
        relay.close()
    assert len(taken) * size > 500_000
    assert all(meta.ready for meta in fleet.store.get_many(taken).values())


def test_a_redis_broker_that_refuses_info_takes_copies(fleet_of, url_of, own_server):
    with no_background_replay():
        fleet = fleet_of(url_of("sqlite"), own_server(Redis("--rename-command", "INFO", "other")))
        assert copy_to_the_broker(fleet, "a", 1)


def test_what_a_dead_reader_had_in_hand_is_soon_delivered(fleet_of, url_of):
    with no_background_replay(), patch.object(redis_broker, "_ABANDONED_AFTER", 1):
        fleet = fleet_of(url_of("sqlite"))
        assert copy_to_the_broker(fleet, "a", 1)
        dead, living = relay_of(fleet), relay_of(fleet)
        assert next(dead._waiting())
        eventually(lambda: living.drain(None) or fleet.store.get_task_meta("a").ready, PATIENCE)
        for relay in dead, living:
            relay.close()
