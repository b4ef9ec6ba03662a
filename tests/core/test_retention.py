"""The setting ``retention``. The contract has what every store must do with it."""

import json
import os
import pickle
from datetime import timedelta
from unittest.mock import patch
from urllib.parse import quote, urlencode

import pytest

from result_backends import Backend, ConfigurationError, Keep, RetryPolicy, Tracker
from result_backends._actions import targets
from result_backends._actions.actions import Operator
from result_backends._engine import changes
from result_backends._groups.groups import SavedGroups, saved_group_id
from result_backends._model import time_to_live
from result_backends._runs import messages
from result_backends.settings import split_query
from result_backends.testing import inject_failures
from result_backends.testing.contract.helpers import DAY, HOUR, ago, lifetime_of
from result_backends.urls import parse
from tests.support.actions import forget_as_an_operator
from tests.support.spools import drained, left_behind

RULES = (Keep("30d", state="FAILURE"), Keep("5m", name="*.tick"), Keep(None, name="audit"))
DICTS = [
    {"expires": "30d", "state": "FAILURE"},
    {"expires": "5 min", "name": "*.tick"},
    {"expires": None, "name": "audit"},
]
TEXT = json.dumps(DICTS)


@pytest.fixture
def file_url(tmp_path):
    return f"sqlite:///{tmp_path}/r.db"


@pytest.fixture
def backend(opened):
    return opened("memory://", retention=RULES, final_states=["SUCCESS"])


class TestReading:
    @pytest.mark.parametrize(
        "text",
        [
            TEXT,
            json.dumps(DICTS, indent=2).replace("\n", "\r\n") + "\r\n",
            f"\ufeff{TEXT}",
            f"'{TEXT}'",
            f'"{TEXT}"',
            json.dumps(TEXT),
            repr(DICTS),
            TEXT.replace("}]", "},]"),
            TEXT.replace("expires", "Expires").replace("FAILURE", "failure"),
        ],
    )
    def test_json_as_people_write_it(self, text, monkeypatch):
        monkeypatch.setenv("RESULT_BACKEND_URL", "memory://")
        monkeypatch.setenv("RESULT_BACKEND_RETENTION", text)
        assert Backend.from_config(os.environ).settings.retention == RULES

    @pytest.mark.parametrize(
        "query", [f"retention={TEXT}", f"retention={quote(TEXT)}", urlencode({"retention": TEXT})]
    )
    def test_the_urls_query(self, query, file_url, monkeypatch):
        monkeypatch.setenv("RESULT_BACKEND_URL", f"{file_url}?{query}&expires=1h")
        backend = Backend.from_url()
        for same in (
            backend,
            pickle.loads(pickle.dumps(backend)),
            Backend.from_url(backend.as_uri()),
        ):
            assert (same.settings.retention, same.settings.expires) == (RULES, HOUR)

    def test_a_plus_in_a_name_is_itself(self):
        backend = Backend.from_url('memory://?retention={"expires":1,"name":"c++"}')
        assert backend.settings.retention == (Keep(1, name="c++"),)

    @pytest.mark.parametrize("nothing", [None, [], "", " none ", "[]", '""'])
    def test_no_rules(self, nothing):
        assert Backend.from_url("memory://", retention=nothing).settings.retention == ()

    @pytest.mark.parametrize("states", ["FAILURE,SUCCESS", "ERROR,FAILURE", "PROGRESS,RECEIVED"])
    def test_states_with_commas_and_of_ones_own(self, states):
        assert Keep(1, state=states).state == tuple(states.split(","))

    def test_rules_pickle(self, file_url):
        backend = Backend.from_url(file_url, retention=list(RULES))
        assert pickle.loads(pickle.dumps(backend)).settings.retention == RULES

    @pytest.mark.parametrize(
        ("bad", "message"),
        [
            ({"expires": "soon"}, r"rule 2: Keep\('soon'\) has a bad expires"),
            ({"expires": -1}, "rule 2: .* not negative"),
            ({"expires": True}, "rule 2: .* has a bad expires"),
            ({"state": "FAILURE"}, "rule 2: {'state': 'FAILURE'} lacks expires"),
            ({"expires": 1, "states": "X"}, "rule 2: .* key 'states'. Did you mean 'state'"),
            ({"expires": 1, "state": "FAILED"}, "rule 2: .*'FAILED'.* Did you mean 'FAILURE'"),
            ({"expires": 1, "state": "error"}, "rule 2: .* Did you mean 'FAILURE'"),
            ({"expires": 1, "state": "CANCELLED"}, "rule 2: .* Did you mean 'REVOKED'"),
            ({"expires": 1, "state": "SUCCEEDED"}, "rule 2: .* Did you mean 'SUCCESS'"),
            ({"expires": 1, "state": ["SUCCESS,PROGRESS"]}, "rule 2: .* holds a comma"),
            ({"expires": "1M"}, "rule 2: .* could mean months or minutes"),
            ({"expires": 1, "state": []}, "rule 2: .* has a bad state"),
            ({"expires": 1, "state": "*"}, "rule 2: .* is for names"),
            ({"expires": 1, "name": "a\0"}, "rule 2: .* a control character"),
            ({"expires": 1, "name": ""}, "rule 2: .* has a bad name"),
            ({"expires": 1, "name": ["a"]}, "rule 2: .* has a bad name"),
            ("30d", "rule 2: expected a Keep, or a dict with expires, got '30d'"),
        ],
    )
    def test_a_bad_rule_is_named(self, bad, message):
        for given in [DICTS[0], bad], json.dumps([DICTS[0], bad]):
            with pytest.raises(ConfigurationError, match=f"bad value for retention: {message}"):
                Backend.from_url("memory://", retention=given)

    @pytest.mark.parametrize(
        ("query", "message"),
        [
            ("retention=30d", "For one lifetime for every task, set expires"),
            ("retention=[{expires:30d}]", "the JSON is wrong at 'expires:30d"),
            ('retention=[{"expires":1', "the JSON is wrong at its end"),
            ('retention={"expires":1,"expires":2}', "the key 'expires' comes twice"),
            ("retention={'expires':1,'expires':2}", "the key 'expires' comes twice"),
            ('retention={"expires":1}&retention={"expires":2}', "gives retention twice"),
            ('retension={"expires":1}', "Did you mean 'retention'"),
            pytest.param("retention=" + "[" * 100_000, "nested too deeply", id="deep"),
        ],
    )
    def test_bad_text_says_why(self, query, message):
        with pytest.raises(ConfigurationError, match=message):
            Backend.from_url(f"memory://?{query}")

    @pytest.mark.parametrize(
        "url", ["plug://?retention=7d", "redis://?retention_ms=7", "plug://?retentions=7"]
    )
    def test_a_drivers_parameter_still_reaches_it(self, url):
        assert split_query(parse(url)) == ({}, parse(url))


def test_a_star_is_the_only_wildcard(opened):
    backend = opened("memory://", retention=[Keep(60, name="a?[b].*"), Keep(120, name="*")])
    for name in "a?[b].c", "axb.c", "A?[b].c", None:
        backend.mark_as_done(str(name), name=name)
    lifetimes = [lifetime_of(backend, k) for k in ("a?[b].c", "axb.c", "A?[b].c", "None")]
    assert lifetimes == [60, 120, 120, DAY]


def test_only_a_rule_that_names_an_unfinished_state_shortens_it(opened):
    rules = [Keep("5m", name="tick"), Keep("1h", state=["pending", "REVOKED"])]
    backend = opened("memory://", retention=rules, expires=None)
    states = "PENDING", "REVOKED", "STARTED", "RETRY", "PROGRESS", "SUCCESS"
    for state in states:
        backend.store_result(state, None, state, name="tick")
    assert [lifetime_of(backend, k) for k in states] == [HOUR, HOUR, None, None, None, 300]
    backend.mark_as_done("own", name="tick", expires=None)
    assert lifetime_of(backend, "own") is None


def test_the_name_is_read_only_where_a_rule_by_name_could_matter(opened):
    backend = opened("memory://", retention=RULES[:2])
    store = type(backend)
    with patch.object(store, "_read", autospec=True, side_effect=store._read) as read:
        backend.mark_as_started("t")
        backend.mark_as_failure("t", KeyError())
        backend.mark_as_done("named", name="a.tick")
        backend.mark_as_done("own", expires=5)
        backend.mark_as_done("new", if_absent=True)
        assert read.call_count == 0
        backend.mark_as_done("nameless")
        assert read.call_count == 1


@pytest.mark.parametrize("first_name", [None, "a.tick"])
def test_a_name_that_arrives_between_the_read_and_the_write_counts(url, opened, first_name):
    backend, other = opened(url, retention=RULES), opened(url)
    if first_name:
        other.mark_as_started("t", name=first_name)
    named = changes.named

    def overtaken(change, head):
        if not (head and head.name == "audit"):
            other.mark_as_started("t", name="audit")
        return named(change, head)

    with patch.object(changes, "named", overtaken):
        assert backend.mark_as_done("t", 1)
    assert (backend.get_task_meta("t").result, lifetime_of(backend, "t")) == (1, None)


def test_a_write_without_a_name_recognises_its_lost_reply(backend):
    backend.mark_as_started("t", name="a.tick")
    with inject_failures(backend, times=2, lose_reply=True) as seen:
        assert backend.mark_as_done("t")
    assert (seen.failed, lifetime_of(backend, "t")) == (2, 300)


def test_tiers_and_offloaded_results(file_url, opened, tmp_path):
    backend = opened(f"memory://;{file_url}?retention={TEXT}", offload=tmp_path, offload_over=10)
    backend.mark_as_started("t", name="a.tick")
    backend.mark_as_done("t", "x" * 100)
    assert backend.get_task_meta("t").result == "x" * 100
    assert [lifetime_of(tier, "t") for tier in (backend, backend.durable)] == [300, 300]


class TestRuns:
    def test_a_lease_lengthens_a_short_rule_only_while_the_task_runs(self, opened):
        backend = opened("memory://", retention=[Keep(10, state=["STARTED", "SUCCESS"])])
        with backend.claim("t", lease=60) as task:
            assert lifetime_of(backend, "t") == 180
            task.done()
        assert lifetime_of(backend, "t") == 10

    def test_a_takeover_inherits_nothing_that_the_lease_has_added(self, backend):
        with ago(30):
            abandoned = backend.claim("t", name="a.tick")
        with abandoned:
            pass
        with backend.claim("t") as task:
            task.done()
        assert lifetime_of(backend, "t") == 300

    def test_a_retry_outlasts_its_delay(self, opened):
        backend, seen = opened("memory://", retention=[Keep(10, state="RETRY")]), []

        def job():
            if not seen:
                raise KeyError

        with patch("result_backends._runtime.clock.sleep") as sleep:
            sleep.side_effect = lambda _: seen.append(lifetime_of(backend, "t"))
            Tracker(backend, RetryPolicy(2, backoff=[60])).run("t", job)
        assert (seen, lifetime_of(backend, "t")) == ([70], DAY)


class TestOperators:
    def cancel(self, backend):
        engine = backend.rb_engine
        (done,) = Operator(engine).cancel(targets.named(engine, ["t"]))
        assert done.reason is None
        return lifetime_of(backend, "t")

    def test_a_short_rule_by_name_does_not_end_a_cancellation(self, backend):
        backend.store_result("t", None, "PENDING", name="a.tick")
        assert self.cancel(backend) == DAY

    @pytest.mark.parametrize(("own", "kept"), [({}, HOUR), ({"expires": "7d"}, 7 * DAY)])
    def test_a_cancellation_follows_a_rule_for_its_state(self, opened, own, kept):
        backend = opened("memory://", retention=[Keep("1h", state="REVOKED", name="a.*")])
        backend.store_result("t", None, "PENDING", name="a.tick", **own)
        assert self.cancel(backend) == kept

    def test_what_stays_of_a_deleted_task_lasts_as_long_as_it_could_wait(self, backend):
        backend.store_result("t", None, "PENDING", name="audit")
        forget_as_an_operator(backend, "t")
        assert (backend.get_task_meta("t").status, lifetime_of(backend, "t")) == ("REVOKED", None)

    @pytest.mark.parametrize(("name", "kept"), [("a.tick", DAY), ("audit", None)])
    def test_a_task_that_is_sent_again_waits_as_any_other(self, backend, name, kept):
        engine = backend.rb_engine
        backend.mark_as_failure("t", KeyError(), name=name)
        assert engine.write(changes.requeuing(engine, engine.read("t", "retry")), "retry")
        assert lifetime_of(backend, "t") == kept


class TestSpool:
    def test_the_writers_rules_count_whoever_delivers(self, file_url, opened, tmp_path):
        for name in "a.tick", "audit", "other":
            opened(file_url).mark_as_started(name, name=name)
        with left_behind(file_url, tmp_path / "spool", retention=RULES) as writer:
            for task_id in "a.tick", "audit", "other", "absent":
                writer.mark_as_done(task_id)
        backend = drained(opened(file_url, spool=tmp_path / "spool"))
        lifetimes = [lifetime_of(backend, k) for k in ("a.tick", "audit", "other", "absent")]
        assert lifetimes == [300, None, DAY, DAY]

    def test_an_outage_longer_than_a_rule_leaves_no_task_running(
        self, file_url, opened, tmp_path, monkeypatch
    ):
        # The store's clock would not go back with ours.
        monkeypatch.setattr(type(opened(file_url)), "_server_time", lambda *_: None)
        with ago(HOUR + 1):
            opened(file_url).mark_as_started("t", name="a.tick")
        with left_behind(file_url, tmp_path / "spool", retention=RULES) as writer, ago(HOUR):
            for task_id in "t", "absent", "reused":
                writer.mark_as_done(task_id, 1, name="a.tick")
        opened(file_url).mark_as_started("reused")
        backend = drained(opened(file_url, spool=tmp_path / "spool"))
        done, absent, reused = backend.get_many(["t", "absent", "reused"]).values()
        assert (done.result, absent.exists, reused.status) == (1, False, "STARTED")
        assert 0 < time_to_live(backend.rb_engine.read("t", "test")) <= 300


def test_what_serves_tasks_lasts_as_long_as_the_longest_rule(opened):
    engine = opened("memory://", retention=[Keep("90d", name="x"), Keep("5m")]).rb_engine
    assert engine.settings.longest_lifetime() == messages.lifetime(engine, 60) == 90 * DAY
    SavedGroups(engine).save("g", [])
    group = engine.read(saved_group_id("g"), "test")
    assert timedelta(microseconds=group.expires_at - group.updated_at) == timedelta(90)
    assert opened("memory://", retention=[Keep("5m")]).settings.longest_lifetime() == DAY
    assert opened("memory://", retention=RULES).settings.longest_lifetime() is None
