from unittest.mock import patch

import pytest

from result_backends import Write
from result_backends._engine.identity import identity_of, stored_identity
from result_backends._groups import keys
from result_backends._groups.groups import Group, SavedGroups
from result_backends._runs.run import Role, Run
from result_backends._runtime import clock
from result_backends._upkeep import copying
from result_backends.cli import copy as command
from result_backends.testing.contract.helpers import expired
from result_backends.testing.contract.records import IDS
from tests.release.test_custom_store import Scanned
from tests.support import bulk
from tests.support.commands import on_terminal, run, run_json

NOTHING = {"copied": 0, "unchanged": 0, "kept": 0, "groups": 0, "failed": {}}


@pytest.fixture
def pair(url_of, opened):
    """``pair("a>b")``: a source, a destination, and a function that copies."""

    def make(stores):
        urls = list(map(url_of, stores.split(">")))
        return *map(opened, urls), lambda code=0: run_json("copy", *urls, code=code)

    return make


@pytest.mark.parametrize(
    "stores",
    [
        "sqlite>redis",
        "redis>mongodb",
        "mongodb>postgresql",
        "postgresql>mariadb",
        "mariadb>memcached",
    ],
)
def test_records_arrive_as_they_are_and_a_rerun_changes_nothing(pair, stores):
    source, destination, copy = pair(stores)
    source.store_many(Write(task_id, None, "STARTED", name=task_id) for task_id in IDS)
    source.mark_as_failure(IDS[0], KeyError("x"), "trace", extra={"u": 7}, expires=None)
    source.mark_as_done(IDS[1], {1: b"\0"}, expires=600)
    source.mark_as_done("gone", expires=0.01)
    expired(source, "gone")
    with patch.object(copying, "STEP", 3):
        assert copy() == {**NOTHING, "copied": len(IDS)}
        assert copy() == {**NOTHING, "unchanged": len(IDS)}
    assert destination.get_many([*IDS, "gone"]) == source.get_many([*IDS, "gone"])


def test_a_copy_ends_when_its_original_does(pair, shared_server):
    source, destination, copy = pair("sqlite>redis")
    source.store_many([Write("t", 1, "SUCCESS", expires=600), Write("u", 1, "SUCCESS", expires=0)])
    with patch("result_backends._runtime.clock.now", return_value=clock.now() + 500 * 10**6):
        copy()
    key = f"{destination.settings.namespace}:rb:task:"
    with shared_server("redis").client() as client:
        assert 0 < client.ttl(key + "t") <= 100
        assert client.ttl(key + "u") == -1


def test_a_rerun_brings_news_and_spares_what_is_final_or_newer(pair):
    source, destination, copy = pair("sqlite>mongodb")
    task_ids = ["moved on", "final there", "newer there"]
    source.store_many(Write(task_id, "first", "STARTED") for task_id in task_ids)
    source.mark_as_started("ended there")
    copy()
    destination.mark_as_done("final there", "theirs")
    source.store_many(Write(task_id, "second", "SUCCESS") for task_id in task_ids)
    destination.mark_as_started("newer there", "theirs")
    destination.mark_as_done("ended there")
    report = copy(code=1)
    assert report == {**NOTHING, "copied": 1, "kept": 1, "failed": report["failed"]}
    assert report["failed"] == {
        "final there": "it went on in both stores. DST keeps its SUCCESS, and SRC has SUCCESS",
        "newer there": "it went on in both stores. DST keeps its STARTED, and SRC has SUCCESS",
    }
    results = [meta.result for meta in destination.get_many(task_ids).values()]
    assert results == ["second", "theirs", "theirs"]


def test_values_travel_undecoded(url_of, opened):
    source, destination = url_of("sqlite"), url_of("sqlite")
    opened(source, serializer="pickle").mark_as_done("t", range(3))
    assert run("copy", source, destination).stdout == "Copied 1 task.\n"
    assert opened(destination, accept="pickle").get_task_meta("t").result == range(3)


@pytest.mark.parametrize(
    ("stores", "size"), [("redis>memcached", 2**21), ("sqlite>mariadb", 9**7 * 2)]
)
def test_a_record_that_is_too_large_stops_no_other(pair, stores, size):
    source, destination, copy = pair(stores)
    source.store_many(Write(f"t{n}", b"x" * (size if n == 2 else 1), "SUCCESS") for n in range(5))
    report = copy(code=1)
    assert (report["copied"], report["unchanged"], report["kept"]) == (4, 0, 0)
    assert (list(report["failed"]), "accepts" in report["failed"]["t2"]) == (["t2"], True)
    assert (
        sum(meta.exists for meta in destination.get_many(f"t{n}" for n in range(5)).values()) == 4
    )


def test_a_damaged_record_is_named_and_not_copied(pair, shared_server):
    source, destination, copy = pair("redis>sqlite")
    with shared_server("redis").client() as client:
        client.set(f"{source.settings.namespace}:rb:task:junk", "junk")
    assert list(copy(code=1)["failed"]) == ["junk"]
    assert destination.count_by_state() == {}


@pytest.mark.parametrize("stores", ["sqlite>redis", "redis>mariadb"])
def test_saved_groups_are_copied_and_open_chords_are_not(pair, stores):
    source, destination, copy = pair(stores)
    SavedGroups(source.rb_engine).save("g", ["a", "b"])
    for name in "claimed", "confirmed":
        Group(source.rb_engine, name).set_size(1)
        claim = Group(source.rb_engine, name).report("member", b"")
    with claim:
        pass
    assert copy() == {**NOTHING, "groups": 1}
    assert SavedGroups(destination.rb_engine).load("g") == ["a", "b"]
    assert not Group(destination.rb_engine, "confirmed").confirmed()


@pytest.mark.parametrize("store", ["sqlite", "redis", "mongodb"])
def test_open_chords_are_told_of_and_the_keys_of_add_ons_are_copied(url, backend, url_of, opened):
    for name in "open", "also open", "confirmed":
        Group(backend.rb_engine, name).set_size(1)
    with Group(backend.rb_engine, "confirmed").report("member", b""):
        keys.put(backend.rb_engine, b"k", b"value", None)
    assert "2 chords in progress" in run("copy", url, destination := url_of("sqlite")).stderr
    assert opened(destination).rb_engine.read(keys.id_of(b"k"), "get").payload == b"value"


def run_once(backend, label):
    backend.mark_as_started("t", tags=[label])
    backend.emit("t", label)


def journal(backend):
    return [entry.value for entry in backend.history("t")]


def test_a_task_that_was_queued_before_the_switch_and_ran_after_it_has_lost_nothing(pair):
    source, destination, copy = pair("sqlite>sqlite")
    source.store_result("t", None, "PENDING", tags=["a"])
    destination.mark_as_done("t", tags=["a"])
    assert copy() == {**NOTHING, "kept": 1}
    destination.mark_as_done("queued again")
    source.store_result("queued again", None, "PENDING")
    assert list(copy(code=1)["failed"]) == ["queued again"]


@pytest.mark.parametrize("stores", ["sqlite>redis", "redis>mongodb", "mongodb>postgresql"])
def test_a_task_that_ran_again_after_the_switch_is_named(pair, stores):
    source, destination, copy = pair(stores)
    source.mark_as_done("other")
    copy()
    run_once(source, "first")
    run_once(destination, "second")
    destination.mark_as_done("t")
    report = copy(code=1)
    assert report == {**NOTHING, "unchanged": 1, "failed": {"t": report["failed"]["t"]}}
    assert all(word in report["failed"]["t"] for word in ("both stores", "tags", "journal"))
    assert (journal(source), journal(destination)) == (["first"], ["second"])


@pytest.mark.parametrize("stores", ["sqlite>redis", "redis>mongodb", "mongodb>postgresql"])
def test_a_newer_result_keeps_the_journal_and_tags_of_the_run_that_it_replaces(pair, stores):
    source, destination, copy = pair(stores)
    run_once(destination, "first")
    run_once(source, "second")
    source.mark_as_done("t", "result")
    for _ in range(2):
        report = copy(code=1)
        assert report == {**NOTHING, "failed": {"t": report["failed"]["t"]}}
        assert "journal of its run in SRC is left behind" in report["failed"]["t"]
    meta = destination.get_task_meta("t")
    assert (meta.result, sorted(meta.tags)) == ("result", ["first", "second"])
    assert journal(destination) == ["first"]


def test_a_task_that_was_only_queued_in_the_destination_gets_its_result(pair):
    source, destination, copy = pair("redis>sqlite")
    destination.store_result("t", None, "PENDING", tags=["sender's"])
    run_once(source, "worker's")
    source.mark_as_done("t", 1)
    assert copy() == {**NOTHING, "copied": 1}
    assert sorted(destination.get_task_meta("t").tags) == ["sender's", "worker's"]
    assert journal(destination) == ["worker's"]


def test_a_failure_that_has_since_succeeded_is_named(url_of, opened):
    source = opened(old := url_of("sqlite"), final_states="SUCCESS")
    source.mark_as_failure("t", KeyError())
    run("copy", old, new := url_of("sqlite"))
    source.mark_as_done("t", 1)
    assert "DST keeps its FAILURE, and SRC has SUCCESS" in run("copy", old, new, code=1).stdout
    run("copy", old, f"{new}&final_states=SUCCESS")
    assert opened(new).get_task_meta("t").result == 1


def test_a_task_whose_journals_differ_is_counted_once(pair):
    source, destination, copy = pair("sqlite>redis")
    run_once(source, "shared")
    copy()
    destination.emit("t", "there")
    source.emit("t", "here")
    source.mark_as_done("t")
    assert {**copy(code=1), "failed": {}} == NOTHING


def test_journals_and_tags_that_the_destination_cannot_keep_are_named(pair):
    source, destination, copy = pair("sqlite>memcached")
    source.mark_as_done("plain")
    source.mark_as_done("tagged", tags=["a"])
    source.mark_as_started("journaled")
    source.emit("journaled", 1)
    failed = {"journaled": "its journal is left behind, since DST keeps none"}
    assert copy(code=1) == {**NOTHING, "copied": 2, "failed": failed}
    assert destination.get_task_meta("tagged").tags == ["a"]

    own, counts = Scanned(), copying.CopyCounts()
    list(copying.copy_records(source.rb_engine, own.rb_engine, counts))
    assert counts.failed == {**failed, "tagged": "its tags are left behind, since DST keeps none"}
    assert (own.get_task_meta("tagged").status, own.get_task_meta("tagged").tags) == ("SUCCESS", [])


def test_a_result_over_the_destinations_own_limit_is_named(url_of, opened):
    opened(old := url_of("sqlite")).mark_as_done("t", bytes(2000))
    report = run_json("copy", old, f"{url_of('sqlite')}&max_result_bytes=1KiB", code=1)
    assert "max_result_bytes is 1" in report["failed"]["t"]


def test_a_result_that_inflates_past_the_default_limit_is_named(url_of, opened):
    old, new, large = url_of("sqlite"), url_of("sqlite"), bytes(2**26 + 1)
    opened(old, max_result_bytes="1GiB", compression="zlib").mark_as_done("t", large)
    assert "max_result_bytes is 64" in run_json("copy", old, new, code=1)["failed"]["t"]
    assert not opened(new).get_task_meta("t").exists
    run("copy", old, raised := f"{new}&max_result_bytes=1GiB")
    assert opened(raised).get_task_meta("t").result == large


def test_a_destination_that_redacts_is_refused(url_of):
    redacting = f"{url_of('sqlite')}&redact=operator:getitem"
    assert "cannot redact" in run("copy", url_of("sqlite"), redacting, code=2).stderr


def test_tiers_are_copied_past_their_hot_tier(url_of, opened):
    source, destination = (f"{url_of('redis')};{url_of('sqlite')}" for _ in range(2))
    opened(source).mark_as_done("t", 1)
    run("copy", source, destination)
    meta = opened(destination).get_task_meta("t")
    assert (meta.result, meta.source) == (1, "sqlite")


def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(url_of, opened):
    source = url_of("sqlite")
    bulk.fill(opened(source), 1200)
    with patch.object(command, "_LINE_EVERY", 500):
        done = run("copy", source, url_of("sqlite"))
    assert done.stderr == "500 of 1,200 tasks\n1,000 of 1,200 tasks\n"
    screen = on_terminal("copy", source, url_of("sqlite"))
    assert "1200/1200" in screen
    assert screen.endswith("Copied 1,200 tasks.\r\n")


def test_nothing_is_created_for_a_copy_that_cannot_start(url_of, tmp_path):
    new = f"sqlite:///{tmp_path}/new.db"
    assert "no file" in run("copy", f"sqlite:///{tmp_path}/typo.db", new, code=1).stderr
    assert "cannot list" in run("copy", url_of("memcached"), new, code=1).stderr
    assert "same store" in run("copy", new, new, code=2).stderr
    assert "would end with this command" in run("copy", new, "memory://", code=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_a_copy_has_every_field_but_no_lease_and_no_identity(pair):
    source, destination, copy = pair("sqlite>redis")
    origin, target = source.rb_engine, destination.rb_engine
    identity_of(origin.store)
    fields = {"tags": ("a",), "queue": "q", "root_id": "root", "parent_id": "parent"}
    run = Run(origin, "t", Role.WORKER, attempt=2, fields=fields)
    origin.write(run.prepare("STARTED", None, starts=True)(), "store_result")
    with source.claim("claimed"):
        assert copy() == {**NOTHING, "copied": 2}
        assert source.claim("claimed") is None
        assert destination.fail_stuck() == []
        assert destination.claim("claimed").attempt == 2
    assert target.read("t", "copy") == origin.read("t", "copy")
    assert stored_identity(target.store) is None


@pytest.mark.parametrize(
    "stores", ["sqlite>redis", "redis>mongodb", "mongodb>postgresql", "postgresql>mariadb"]
)
def test_steps_are_copied_with_their_task(pair, stores):
    source, destination, copy = pair(stores)
    for names in range(20), range(20, 40):
        with source.claim("t") as run:
            for name in names:
                run.step(str(name), int, name)
                run.emit(name)
        assert copy() == {**NOTHING, "copied": 1}
    with destination.claim("t") as run:
        assert [run.step(str(name), pytest.fail) for name in range(40)] == list(range(40))
    assert journal(destination) == list(range(40))


def test_steps_that_the_destination_cannot_keep_are_named(pair):
    source, _, copy = pair("sqlite>memcached")
    with source.claim("t") as run:
        run.step("pay", int)
    assert "steps are left behind" in copy(code=1)["failed"]["t"]
