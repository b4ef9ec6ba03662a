import asyncio
import pickle
from collections import deque
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import date
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Generic, TypeVar

import numpy as np
import pytest
from django.utils.functional import lazystr
from pydantic import BaseModel, Field, model_validator
from taskiq import (
    Context,
    InMemoryBroker,
    ScheduledTask,
    SimpleRetryMiddleware,
    TaskiqDepends,
    TaskiqResult,
    TaskiqScheduler,
)
from taskiq.depends.progress_tracker import TaskProgress, TaskState
from taskiq.exceptions import ResultGetError, TaskRejectedError
from taskiq.schedule_sources import LabelScheduleSource
from taskiq.serializers import JSONSerializer, PickleSerializer

from result_backends import Backend, ConfigurationError, DecodeError, EncodeError, current_task
from result_backends.integrations.taskiq import TaskiqBackend, TrackStarted
from result_backends.testing import inject_failures
from tests.integrations import taskiq_app
from tests.support import functions
from tests.support.classes import Colour, Doubled, Hiding, Holder, Job, Login, with_attributes
from tests.support.servers import PASSWORD, SERVERS
from tests.support.workers import PATIENCE, outage, quick_on, until, until_spooled, worker

pytestmark = pytest.mark.anyio
T = TypeVar("T")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def start(configure, log):
    @asynccontextmanager
    async def start(url):
        configure(url)
        with worker(
            log, "taskiq", "worker", "tests.integrations.taskiq_app:broker", "--workers", "1"
        ):
            app = taskiq_app.build()
            await app.broker.startup()
            try:
                yield app
            finally:
                await app.broker.shutdown()

    return start


def outcome(task):
    return task.wait_result(check_interval=0.01, timeout=PATIENCE)


async def eventually(ask, expected):
    async with asyncio.timeout(PATIENCE):
        while await ask() != expected:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("store", quick_on("mongodb"))
async def test_a_real_worker(start, url):
    async with start(url) as app:
        backend = app.broker.result_backend.backend
        added = await outcome(await app.add.kicker().with_labels(tenant="a").kiq(1, 2))
        assert (added.is_err, added.return_value, added.labels) == (False, 3, {"tenant": "a"})

        for job, error in (app.unstorable, EncodeError), (app.endless, TimeoutError):
            assert isinstance((await outcome(await job.kiq())).error, error)
        declined = await app.decline.kiq()
        with pytest.raises(functions.Declined, match="visa: expired"):
            (await outcome(declined)).raise_for_error()
        meta = await backend.get_task_meta(declined.task_id)
        assert (meta.status, meta.name) == ("FAILURE", "decline")
        assert "in decline" in meta.traceback

        invoice, progress = (
            await app.invoice.kiq(),
            TaskProgress(state="RENDERING", meta={"page": 1}),
        )
        await eventually(invoice.get_progress, progress)
        assert not await invoice.is_ready()
        await app.open_gate()
        expected = taskiq_app.Invoice(due=date(2030, 1, 2), lines=[1, 2])
        assert (await outcome(invoice)).return_value == expected
        assert await invoice.get_progress() == progress

        lucky = await app.second_time_lucky.kiq()

        async def status():
            return (await backend.get_task_meta(lucky.task_id)).status

        # The second attempt is held until the first one's failure has been stored.
        await eventually(lambda: app.broker.redis.exists(f"saved:{lucky.task_id}"), 1)
        await app.open_gate()
        await eventually(status, "SUCCESS")
        assert (await lucky.get_result()).return_value == "lucky"
        if "listing" in backend.capabilities:
            assert await backend.count_by_state() == {"SUCCESS": 3, "FAILURE": 3}


@pytest.mark.parametrize("store", quick_on("redis", among=SERVERS))
async def test_a_real_worker_and_its_client_ride_out_an_outage(start, own_server, store, log):
    server = own_server(SERVERS[store]())
    async with start(server.url() + "?call_timeout=120") as app:
        assert (await outcome(await app.add.kiq(0, 0))).return_value == 0
        with outage(server, log):
            waits = asyncio.gather(*[outcome(await app.add.kiq(n, 1)) for n in range(10)])
            await asyncio.sleep(0)  # so that the waits begin while the store is down
        assert [result.return_value for result in await waits] == list(range(1, 11))
    assert PASSWORD not in log.read_text()


@pytest.fixture
def results():
    return TaskiqBackend("memory://")


def result(value=None, error=None, **rest):
    return TaskiqResult(
        is_err=error is not None, return_value=value, error=error, execution_time=1.5, **rest
    )


async def test_a_result_comes_back_whole(results):
    await results.set_result("t", sent := result({1: (2, 3)}, labels={"a": 1}, log="text"))
    assert (await results.get_result("t", with_logs=True)).model_dump() == sent.model_dump()
    assert (await results.get_result("t")).log is None
    assert await results.get_progress("t") is None


async def test_an_unknown_task_has_no_result(results):
    assert not await results.is_result_ready("t")
    assert await results.get_progress("t") is None
    with pytest.raises(ResultGetError):
        await results.get_result("t")


async def test_a_retry_replaces_failure_and_nothing_replaces_success(results):
    await results.set_result("t", result(error=TaskRejectedError()))
    assert isinstance((await results.get_result("t")).error, TaskRejectedError)
    await results.set_result("t", result(1))
    await results.set_result("t", result(error=KeyError()))
    assert (await results.get_result("t")).return_value == 1


@pytest.mark.parametrize("state", TaskState)
async def test_progress_is_never_a_result_and_never_replaces_one(results, state):
    await results.set_progress("t", TaskProgress(state=state, meta=5))
    assert (await results.get_progress("t")).state is state
    assert not await results.is_result_ready("t")
    await results.set_result("t", result(error=KeyError()))
    await results.set_progress("t", TaskProgress(state=state, meta=6))
    assert isinstance((await results.get_result("t")).error, KeyError)


@dataclass
class Point:
    x: int


async def test_default_retries_hide_failed_attempts_and_an_outage_loses_no_task(results):
    broker = InMemoryBroker(await_inplace=True).with_result_backend(results)
    broker.add_middlewares(SimpleRetryMiddleware(), TrackStarted())
    ready = []

    @broker.task(retry_on_error=True)
    async def flaky() -> Point:
        ready.append(await results.is_result_ready("t"))
        if len(ready) < 3:
            raise ConnectionError
        return Point(1)

    with inject_failures(results.backend, error=PermissionError(), on="write") as seen:
        task = await flaky.kicker().with_task_id("t").kiq()
    assert (seen.failed, ready) == (1, [False] * 3)
    assert (await task.get_result()).return_value == Point(1)


async def test_a_borrowed_backend_is_left_as_it_was():
    @dataclass
    class Report:
        pages: int

    borrowed = Backend.from_url("memory://", final_states=["SUCCESS"])
    result = TaskiqResult(is_err=False, return_value=Report(3), execution_time=0)
    await TaskiqBackend(borrowed).set_result("t", result)
    assert borrowed.get_task_meta("t").result == {"pages": 3}
    with pytest.raises(EncodeError):
        borrowed.mark_as_done("u", Report(3j))  # which Taskiq's own conversion would take


@pytest.mark.slow
@pytest.mark.parametrize("store", ["redis", "postgresql", "mongodb"])
async def test_results_outlast_an_outage_far_longer_than_call_timeout(
    start, own_server, store, tmp_path, log
):
    server = own_server(SERVERS[store]())
    async with start(server.url() + "?call_timeout=1&attempt_timeout=1&spool=true") as app:
        await outcome(await app.add.kiq(0, 0))
        backend = app.broker.result_backend.backend
        with server.killed():
            tasks = [await app.tallied.kiq(n, str(tmp_path)) for n in [*range(100), "fail"]]
            until_spooled(backend.sync, len(tasks))
        await backend.wait(tasks[0].task_id, PATIENCE)
        *done, failed = [await outcome(task) for task in tasks]
    assert [result.return_value for result in done] == list(range(100))
    assert isinstance(failed.error, KeyError)
    assert functions.runs(tmp_path) == {task.task_id: 1 for task in tasks}
    assert log.read_text().count("[result_backends]") < 20


class Renamed(BaseModel):
    user_id: int = Field(serialization_alias="userId")

    @model_validator(mode="before")
    @classmethod
    def _by_its_name(cls, data):
        return {"user_id": data["user_id"]}


class Aliased(BaseModel):
    user_id: int = Field(alias="userId")


@pytest.mark.parametrize("value", [Renamed(user_id=1), Aliased(userId=1)])
@pytest.mark.parametrize("serializer", ["msgpack", JSONSerializer(), PickleSerializer()])
async def test_a_model_with_an_alias_comes_back_as_the_model(value, serializer):
    async def job():
        return value

    job.__annotations__["return"] = type(value)
    broker = InMemoryBroker().with_result_backend(TaskiqBackend("memory://", serializer=serializer))
    assert (await outcome(await broker.register_task(job, "job").kiq())).return_value == value


async def returned(value, annotation, **settings):
    async def job():
        return value

    job.__annotations__["return"] = annotation
    broker = InMemoryBroker().with_result_backend(TaskiqBackend("memory://", **settings))
    return await outcome(await broker.register_task(job, "job").kiq())


@dataclass
class Page(Generic[T]):
    items: list[T]


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (Holder((1, b"\xff", date(2030, 1, 2))), Holder),
        (np.int64(2**60 + 1), int),
        (Page([Point(1)]), Page[Point]),
        (deque([Point(1)]), deque[Point]),
        ([Colour.RED, Path("a")], list[Colour | Path]),
        (Hiding(name="a"), Hiding),
        (lazystr("text"), str),
    ],
)
async def test_the_client_gets_an_equal_value(value, annotation):
    back = (await returned(value, annotation)).return_value
    assert (back, isinstance(back, np.integer)) == (value, False)


ALTERED = [
    Login(user="a", password="s3cret"),
    Doubled(n=3),
    Hiding(name="a", token="s3cret"),
    with_attributes(Job("a"), tries=3),
    Holder(Path("a")),
]


@pytest.mark.parametrize("value", ALTERED, ids=lambda value: type(value).__name__)
async def test_a_value_that_the_client_would_alter_is_an_error_and_is_kept(value):
    results = TaskiqBackend("memory://", keep_results=False)
    await results.set_result("t", success([value]))
    with pytest.raises(DecodeError, match="would not come back equal"):
        await results.get_result("t")
    meta = await results.backend.get_task_meta("t")
    assert (meta.status, "s3cret" in meta.to_json()) == ("SUCCESS", False)


@pytest.mark.parametrize("value", [*ALTERED, {1: "a", "1": "b"}, {1: Point(1), "1": 2}])
@pytest.mark.parametrize("serializer", ["json", JSONSerializer()])
async def test_json_refuses_a_value_that_the_client_would_alter(value, serializer):
    assert isinstance(
        (await returned(value, type(value), serializer=serializer)).error, EncodeError
    )


def success(value, **labels):
    return TaskiqResult(is_err=False, return_value=value, execution_time=0, labels=labels)


async def test_one_of_taskiqs_serializers_and_keep_results():
    results = TaskiqBackend("memory://", serializer=PickleSerializer(), keep_results=False)
    await results.set_result("t", success(Fraction(1, 3)))
    assert (await results.get_result("t")).return_value == Fraction(1, 3)
    assert not await results.is_result_ready("t")
    with pytest.raises(ConfigurationError, match="use expires"):
        TaskiqBackend("memory://", result_ex_time=60)


async def test_each_run_of_a_schedule_with_a_fixed_id_has_its_result():
    runs = iter(range(3))
    broker = InMemoryBroker(await_inplace=True).with_result_backend(TaskiqBackend("memory://"))
    broker.register_task(lambda: next(runs), "tick")
    task = ScheduledTask(
        task_name="tick", labels={}, args=[], kwargs={}, cron="* * * * *", task_id="t"
    )
    for run in range(3):
        await TaskiqScheduler(broker, []).on_ready(LabelScheduleSource(broker), task)
        assert (await broker.result_backend.get_result("t")).return_value == run


async def test_a_result_with_no_progress_before_it_is_one_write():
    results = TaskiqBackend("memory://")
    done = TaskiqResult(is_err=False, return_value=1, execution_time=0)

    async def attempts(task_id):
        with inject_failures(results.backend.sync, 0) as seen:
            await results.set_result(task_id, done)
        assert (await results.get_result(task_id)).return_value == 1
        return seen.attempts

    assert [await attempts(task_id) for task_id in "abc"] == [2, 1, 1]
    for task_id in "de":
        await results.set_progress(task_id, TaskProgress(state="HALF", meta=50))
    assert [await attempts(task_id) for task_id in "de"] == [3, 2]
    assert [(await results.get_progress(task_id)).meta for task_id in "de"] == [50, 50]


async def test_a_meta_pickles_without_taskiqs_serializer(tmp_path):
    results = TaskiqBackend(f"sqlite:///{tmp_path}/r.db", serializer=JSONSerializer())
    async with results.backend as backend:
        await backend.mark_as_done("t", 1)
        with pytest.raises(TypeError, match="without its task system's encoder"):
            pickle.dumps(backend)
        meta = pickle.loads(pickle.dumps(await backend.get_task_meta("t")))
    with pytest.raises(DecodeError, match="'taskiq' is unknown"):
        meta.unwrap()


async def test_a_late_write_of_the_first_attempt_does_not_replace_the_last_ones_failure(results):
    broker, sent = InMemoryBroker(await_inplace=True).with_result_backend(results), []
    retries = SimpleRetryMiddleware(default_retry_count=2, no_result_on_retry=False)
    broker.add_middlewares(TrackStarted(), retries)
    store = results.backend.sync
    write = store._write
    store._write = lambda changes: sent.extend(changes) or write(changes)

    @broker.task("failing", retry_on_error=True)
    async def failing():
        raise KeyError

    task = await failing.kiq()  # the first attempt's failure is stored after the second's
    own = [change for change in sent if change.record.attempt]
    assert (own[-1].record.state, own[-1].record.attempt) == ("FAILURE", 1)
    assert not any(write([change])[0] for change in own)
    assert store.get_task_meta(task.task_id).attempt == 2
    assert "rb_place" not in (await task.get_result()).labels


async def test_a_task_that_is_given_anothers_labels_starts_afresh(results):
    broker = InMemoryBroker(await_inplace=True).with_result_backend(results)
    broker.add_middlewares(TrackStarted(), SimpleRetryMiddleware(default_retry_count=3))

    @broker.task("child")
    async def child(n):
        raise KeyError(n)

    @broker.task("parent")
    async def parent(context: Annotated[Context, TaskiqDepends()]):
        for n, retries in enumerate([True, False]):
            kicker = child.kicker().with_labels(**context.message.labels, retry_on_error=retries)
            await kicker.with_task_id("fixed").kiq(n)
        return current_task().task_id

    task = await parent.kiq()
    assert (await task.get_result()).return_value == task.task_id
    assert (await results.get_result("fixed")).error.args == (1,)
    with pytest.raises(RuntimeError):
        current_task()


async def test_a_task_is_pending_once_sent_and_a_failure_keeps_what_is_not_private(results):
    broker, held = InMemoryBroker(await_inplace=True).with_result_backend(results), []
    broker.add_middlewares(TrackStarted())
    kick, store = broker.kick, results.backend.sync

    async def hold(message):
        held.append(message)

    @broker.task("sign_in")
    async def sign_in(user, password=None):
        raise KeyError

    broker.kick = hold
    sent = [await sign_in.kiq("ann"), await sign_in.kiq("ann", "hunter2")]
    until(lambda: store.count_by_state() == {"PENDING": 2})
    queued_at = store.get_task_meta(sent[0].task_id).created_at
    for message in held:
        await kick(message)
    metas = [store.get_task_meta(task.task_id) for task in sent]
    assert [meta.extra.get("args") for meta in metas] == [["ann"], None]
    assert queued_at == metas[0].created_at < metas[0].run_started_at < metas[0].date_done
    assert (await sent[0].get_result()).labels == {}


async def test_without_the_middleware_a_result_has_its_run_time(results):
    for task_id in "ab":
        await results.set_result(
            task_id, TaskiqResult(is_err=False, return_value=1, execution_time=2)
        )
        meta = await results.backend.get_task_meta(task_id)
        assert (meta.date_done - meta.run_started_at).total_seconds() >= 2


async def test_a_task_is_held_while_only_a_default_spool_has_its_result(tmp_path):
    results = TaskiqBackend(f"sqlite:///{tmp_path}/r.db", call_timeout=0.1)
    store, result = (
        results.backend.sync,
        TaskiqResult(is_err=False, return_value=3, execution_time=0),
    )
    with inject_failures(store, times=None):
        saving = asyncio.create_task(results.set_result("t", result))
        await asyncio.to_thread(until, store.rb_engine.spool.has_entries)
        assert not (await asyncio.wait([saving], timeout=0.3))[0]
    await asyncio.wait_for(saving, PATIENCE)
    assert store.get_task_meta("t").result == 3
    await results.shutdown()
