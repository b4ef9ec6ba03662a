"""Running failed tasks again, with a real worker."""

import re
import subprocess
import uuid
from unittest.mock import patch

import pytest
from celery import Celery, chain
from celery.app.task import Context
from kombu.exceptions import OperationalError

from result_backends._actions import targets
from result_backends._actions.actions import Operator
from result_backends._actions.retrying import BrokerError
from result_backends.integrations.celery.rerunning import CeleryBroker
from result_backends.testing.contract.helpers import PATIENCE, eventually, together
from tests.support.celery_tasks import echo, fails_until, make_app
from tests.support.celery_workers import broker_config, celery_command, worker


@pytest.fixture(scope="module")
def config(shared_server):
    return {
        **broker_config(shared_server("redis")),
        "result_backend": "rb+" + shared_server("postgresql").url(),
        "result_backend_transport_options": {
            "namespace": f"c{uuid.uuid4().hex[:8]}",
            "redact": "tests.support.celery_tasks.without_passwords",
            "history": True,
        },
        "result_extended": True,
        "task_queues": {name: {"routing_key": name} for name in ("celery", "exports")},
    }


@pytest.fixture(scope="module")
def running(config):
    with worker(config) as app:
        yield app


def failed(app, result):
    assert app.backend.store.wait(result.id, PATIENCE).status == "FAILURE"
    return result.id


def retry(app, *task_ids, **options):
    engine = app.backend.store.rb_engine
    operator = Operator(engine, CeleryBroker(app), **options)
    return [reason for _, reason in operator.retry(targets.named(engine, task_ids))]


def command(config, *arguments, code=0):
    keywords = celery_command(config, "result-backend", *arguments)
    done = subprocess.run(**keywords, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == code, done.stderr
    return done


def test_a_rerun_keeps_id_queue_arguments_limits_and_tags(app, tmp_path):
    options = {"queue": "exports", "time_limit": 99, "headers": {"tags": ["customer:42"]}}
    task_id = failed(app, fails_until.apply_async([str(tmp_path), 1], {"a": [2]}, **options))
    before = app.backend.store.get_task_meta(task_id)
    assert (before.tags, before.queue, before.attempt) == (["customer:42"], "exports", 1)
    assert before.worker.startswith("celery@")
    (tmp_path / "mended").touch()
    assert retry(app, task_id, dry_run=True) == [None]
    assert app.backend.store.get_task_meta(task_id) == before
    assert retry(app, task_id) == [None]
    after = app.backend.store.wait(task_id, PATIENCE)
    assert after.result[:4] == [(1,), {"a": [2]}, "exports", [99, None]]
    assert after.result[4]["tags"] == after.tags == ["customer:42"]
    states = [entry.state for entry in app.backend.store.history(task_id)]
    # The sender's PENDING and a STARTED are stored only if the outcome has not come first.
    assert re.fullmatch(
        "(PENDING )?(STARTED )?FAILURE PENDING (STARTED )?SUCCESS", " ".join(states)
    )


def test_two_operators_send_a_task_once_though_it_fails_again(app, tmp_path):
    task_ids = [failed(app, fails_until.delay(str(tmp_path))) for _ in range(10)]
    engine = app.backend.store.rb_engine
    chosen, operator = targets.named(engine, task_ids), Operator(engine, CeleryBroker(app))
    reports = together(4, lambda _: list(operator.retry(chosen)))
    list(app.backend.store.as_completed(task_ids, PATIENCE))
    reports.append(list(operator.retry(chosen)))
    sent = [task_id for report in reports for task_id, reason in report if reason is None]
    assert (sorted(sent), len(list(tmp_path.iterdir()))) == (sorted(task_ids), 20)


def test_what_cannot_be_rerun_faithfully_is_named_and_left(app, tmp_path):
    job = fails_until.s(str(tmp_path))
    in_chain = chain(job.clone(), echo.s()).delay()
    cases = {
        "never ran": in_chain,
        "follows it are hidden or redacted": (job | echo.s(password="hunter2")).delay().parent,
        "hidden": job.clone().apply_async(argsrepr="(...)"),
        "redacted": job.clone().apply_async(kwargs={"password": "hunter2"}),
    }
    task_ids = [failed(app, result) for result in cases.values()]
    before = app.backend.store.get_many(task_ids)
    reasons = dict(zip(cases, retry(app, *task_ids), strict=True))
    assert {case: reason for case, reason in reasons.items() if case not in str(reason)} == {}
    assert app.backend.store.get_many(task_ids) == before
    done = echo.delay(1)
    done.get(PATIENCE)
    assert retry(app, done.id, "nobody") == [
        "it is SUCCESS, not FAILURE",
        "it is unknown or has expired",
    ]


def test_a_later_steps_credential_is_stored_as_asked_and_never_shown(app, config, tmp_path):
    later = app.signature("login", ["hunter2"])
    task_id = failed(app, (fails_until.s(str(tmp_path)) | later).delay().parent)
    assert retry(app, task_id, dry_run=True) == [None]
    assert "hunter2" not in command(config, "get", "--json", task_id).stdout
    assert "hunter2" not in repr(app.backend.get_task_meta(task_id))


def test_a_final_failure_is_left(app, config, tmp_path):
    task_id = failed(app, fails_until.delay(str(tmp_path)))
    options = {**config["result_backend_transport_options"], "final_states": "SUCCESS,FAILURE"}
    strict = make_app(**config | {"result_backend_transport_options": options})
    with strict.backend.store:
        assert "final_states" in retry(strict, task_id)[0]


def test_the_failure_stays_if_sending_fails(app, tmp_path):
    task_id = failed(app, fails_until.delay(str(tmp_path)))
    before = app.backend.store.get_task_meta(task_id)
    down = patch.object(app, "send_task", side_effect=OperationalError("gone"))
    with down, pytest.raises(BrokerError, match="gone"):
        retry(app, task_id)
    after = app.backend.store.get_task_meta(task_id)
    kept = "status", "traceback", "extra", "error_type", "worker", "created_at"
    assert [after[key] for key in kept] == [before[key] for key in kept]
    assert retry(app, task_id) == [None]


def test_a_rate_spaces_the_tasks_out(app, tmp_path):
    task_ids = [failed(app, fails_until.delay(str(tmp_path))) for _ in range(3)]
    engine = app.backend.store.rb_engine
    with patch.object(engine, "sleep") as sleep:
        list(Operator(engine, CeleryBroker(app)).retry(targets.named(engine, task_ids), 0.001))
    assert [round(call.args[0], -2) for call in sleep.call_args_list] == [0, 1000, 1000]


def test_the_command_retries_by_filter_and_asks_first(app, config, tmp_path):
    send = lambda tag: fails_until.apply_async([str(tmp_path)], headers={"tags": tag})  # noqa: E731
    *wanted, other = [failed(app, send(tag)) for tag in ("paged", "paged, b", "b")]
    (tmp_path / "mended").touch()
    assert "Retry 2 tasks? Add --yes" in command(config, "retry", "--tag", "paged", code=2).stderr
    done = command(config, "retry", "--tag", "paged", "--yes", "--rate", "6000/m")
    assert done.stdout.splitlines() == [f"Retried {task_id}." for task_id in wanted]
    states = [app.backend.store.wait(each, PATIENCE).status for each in [*wanted, other]]
    assert states == ["SUCCESS", "SUCCESS", "FAILURE"]
    assert "it is SUCCESS" in command(config, "retry", wanted[0], code=4).stdout


def test_the_command_cancels_a_task_that_a_worker_holds_for_later(app, config):
    queued = echo.apply_async([1], countdown=3600)
    eventually(lambda: app.backend.store.get_task_meta(queued.id).exists)
    assert command(config, "cancel", queued.id).stdout == f"Cancelled {queued.id}.\n"
    assert queued.state == "REVOKED"


def test_the_sweep_command_fails_for_a_task_that_it_cannot_decode(url_of, opened):
    writer = opened(url := url_of("sqlite"), serializer="pickle")
    writer.mark_as_started("pickled", extra={"a": 1})
    done = command({"result_backend": f"rb+{url}"}, "sweep", "--older-than", "0s", code=1)
    assert ("pickled" in done.stderr, writer.get_task_meta("pickled").extra) == (True, {"a": 1})


def test_progress_does_not_undo_a_cancellation():
    backend = Celery(backend="rb+memory://", set_as_current=False).backend
    request = Context(id="t", task="any", hostname="w")
    backend.mark_as_revoked("t")
    backend.store_result("t", {"done": 1}, "PROGRESS", request=request)
    assert backend.get_state("t") == "REVOKED"
    backend.store_result("t", {"pid": 1, "hostname": "w"}, "STARTED", request=request)  # a rerun
    assert backend.get_state("t") == "STARTED"


def test_a_worker_that_hears_of_a_cancellation_keeps_its_extra():
    backend = Celery(backend="rb+memory://", set_as_current=False).backend
    backend.store.store_result("t", "a slip", "REVOKED", extra={"args": [1]})
    backend.mark_as_revoked("t", reason="revoked", store_result=True)  # as the worker's revoke does
    assert backend.store.get_task_meta("t").extra == {"args": [1]}
