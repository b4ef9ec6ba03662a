"""The relay: a queue on the broker for what a worker cannot get to its store, and must not lose.

It carries spooled outcomes, chords' reports, and the news that a run has started or ended. Any
worker with the same store delivers them, but a report waits for a worker of its own app.
"""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import kombu
from kombu.serialization import prepare_accept_content

from result_backends._model import digest, time_to_live
from result_backends._runs import messages
from result_backends._runs.leases import USUAL_LEASE
from result_backends._runtime import clock
from result_backends._spool import spool_of
from result_backends._upkeep import unheard
from result_backends._upkeep.roster import Member, Roster
from result_backends.errors import BackendError
from result_backends.integrations.celery import connections, redis_broker
from result_backends.integrations.celery.config import Setup
from result_backends.integrations.celery.workers import app_mark

if TYPE_CHECKING:
    from result_backends._spool.parcels import Parcel

T = TypeVar("T")

#: A message holds at most so many bytes of items, or else one item alone.
_MESSAGE_BYTES = 2**19
#: A message that nobody can deliver is kept for at least so many seconds, as clocks may differ.
_SHORTEST_LIFE = 86400.0
_OF_ANOTHER_LOGIN = "it is from another login, and waits for a worker that has that login"


def _in_messages(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch, size = list[T](), 0
    for item in items:
        if batch and size + size_of(item) > _MESSAGE_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += size_of(item)
    if batch:
        yield batch


class Relay:
    """Uses one store's queue. Messages are written, and signed, as the app's tasks are."""

    def __init__(self, app: Any, setup: Setup) -> None:
        self._app, self._setup = app, setup
        store = setup.tenants.public.rb_engine.store
        name = f"result_backends.{digest(store.address() or store.uri())[:16]}"
        self._queue = kombu.Queue(name, routing_key=name, durable=True)
        #: The connection on which ``drain`` asks, and the queue as it is bound to that.
        self._open: tuple[Any, Any] | None = None

    def offer(
        self, items: Iterable[T], size_of: Callable[[T], int], send: Callable[[list[T]], bool]
    ) -> bool:
        """Call ``send`` with batches, and with the halves of any that the broker refuses.

        So one item that is too large holds back no other. Returns False, and gives up, if the
        broker does not even take an empty message.
        """
        for batch in _in_messages(items, size_of):
            parts = [batch]
            while parts:
                if send(part := parts.pop()):
                    continue
                if not self.send_entries([]):
                    return False
                if half := len(part) // 2:
                    parts += part[half:], part[:half]
        return True

    def send_entries(self, parcels: Iterable[Parcel]) -> bool:
        """Send entries of the current tenant, and return whether the broker has them."""
        return self._send({"entries": [(n, b64encode(data).decode()) for n, data in parcels]})

    def send_report(self, group_id: str, member_id: str, payload: bytes, callback: Any) -> bool:
        """Send a report to the current tenant's chord, and return whether the broker has it."""
        report = group_id, member_id, b64encode(payload).decode(), callback
        return self._send({"report": report, "app": app_mark(self._app)})

    def send_starts(self, member: Member, payloads: Mapping[int, bytes]) -> bool:
        """Say that a worker lives, and has begun its tasks. ``payloads`` are their messages."""
        kept = {str(run_id): b64encode(payload).decode() for run_id, payload in payloads.items()}
        # As text, since not every serializer has integers of 64 bits.
        return self._send({"worker": json.dumps(member), "starts": kept})

    def send_ends(self, ends: list[tuple[str, int, bool]]) -> bool:
        """Say that runs have ended. Each is a task, a run id, and whether it has an outcome."""
        as_text = [(task_id, str(run_id), has_outcome) for task_id, run_id, has_outcome in ends]
        return self._send({"ends": as_text})

    def _send(self, body: dict[str, Any]) -> bool:
        spool, life = spool_of(self._setup.engine), messages.lifetime(self._setup.engine, 0)
        body["tenant"] = self._setup.tenants.name()
        body["writer"] = list(spool.folder.owner) if spool else []
        body["until"] = clock.now() / 1e6 + max(life, _SHORTEST_LIFE)
        return self._publish(body)

    def _publish(self, body: dict[str, Any]) -> bool:
        try:
            with connections.connected(self._app) as connection:
                if "entries" in body:
                    size = sum(len(text) for _, text in body["entries"])
                    redis_broker.require_room(connection, 2 * size)  # as it is encoded again
                kombu.Producer(connection.default_channel).publish(
                    body,
                    routing_key=self._queue.name,
                    declare=[self._queue],
                    serializer=self._app.conf.task_serializer,
                    delivery_mode="persistent",
                )
        except self._setup.engine.settings.pass_through:
            raise
        except Exception as exc:
            connections.warn(self._app, "hand results to the broker", exc)
            return False
        return True

    def drain(self, report: Callable[[str, str, bytes, Any], None]) -> None:
        """Deliver all that waits. Raises ``BackendError`` if the store is down."""
        left: list[Any] = []
        try:
            try:
                for message in self._waiting():
                    left.append(message)
                    if self._deliver(message, report):
                        left.pop().ack()
            finally:
                for message in left:
                    message.requeue()
        except BackendError:
            raise
        except Exception as exc:
            connections.warn(self._app, "ask the broker for other workers' results", exc)
            self.close(has_failed=True)

    def _waiting(self) -> Iterator[Any]:
        if self._open is None:
            options = redis_broker.reading_options(self._app, self._queue.name)
            connection = connections.new_connection(self._app, **options)
            self._open = connection, None
            self._open = connection, self._queue(connection.default_channel)
            self._open[1].declare()
        connection, queue = self._open
        redis_broker.restore_abandoned(connection)
        while message := queue.get(accept=prepare_accept_content(self._app.conf.accept_content)):
            yield message

    def _deliver(self, message: Any, report: Callable[[str, str, bytes, Any], None]) -> bool:
        """Deliver one message, and return False if it is for another worker or a later try."""
        from result_backends._spool.entries import Owner
        from result_backends._spool.parcels import Parcel

        try:
            body = message.decode()
            with self._setup.tenants.named(body["tenant"]):
                if (spool := spool_of(self._setup.engine)) is None:
                    return False
                sender = Owner(*body["writer"])
                if "entries" in body:
                    parcels = [Parcel(name, b64decode(data)) for name, data in body["entries"]]
                    return spool.receive(parcels, sender) or self._leave_or_drop(body, parcels)
                own = app_mark(self._app)
                if body.get("app", own) != own or not spool.may_deliver(sender):
                    return self._leave_or_drop(body, [])
                if "report" not in body:
                    return self._note_runs(body)
                group_id, member_id, payload, callback = body["report"]
                report(group_id, member_id, b64decode(payload), callback)
                return True
        except BackendError as exc:
            if exc.transient:
                raise
            problem: Exception = exc
        except Exception as exc:
            problem = exc
        self._warn(problem)
        return False

    def _leave_or_drop(self, body: dict[str, Any], parcels: list[Parcel]) -> bool:
        """Return whether a message that this worker cannot deliver is of no use to any other."""
        from result_backends._spool import entries

        lives = (time_to_live(entries.load(each.data).record) for each in parcels)
        if clock.now() / 1e6 > body["until"] and all(s is not None and s <= 0 for s in lives):
            return True
        writer, spool = entries.Owner(*body["writer"]), spool_of(self._setup.engine)
        # A login that has reached its store is known to have another one.
        if spool and not (writer.identity or spool.may_deliver(writer)):
            self._warn(LookupError(_OF_ANOTHER_LOGIN))
        return False

    def _warn(self, problem: Exception) -> None:
        connections.warn(self._app, f"deliver a message of the queue {self._queue.name}", problem)

    def _note_runs(self, body: dict[str, Any]) -> bool:
        engine, lease = self._setup.engine, self._setup.lease or USUAL_LEASE
        if "ends" in body:
            ends = [(task_id, int(run_id), bool(has)) for task_id, run_id, has in body["ends"]]
            unheard.note_ends(engine, ends, lease)
            return True
        roster = Roster(self._setup.tenants.public.rb_engine, lease)
        payloads = {int(run_id): b64decode(text) for run_id, text in body["starts"].items()}
        member = Member.from_list(json.loads(body["worker"]))
        return unheard.note_starts(roster, engine, member, payloads)

    def close(self, has_failed: bool = False) -> None:
        if self._open:
            connections.close(self._open[0], has_failed)
            self._open = None
