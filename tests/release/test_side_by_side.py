"""Each earlier release and this code, at work on one store at once.

An old process need not be able to decode what this code stores, but it must respect its state.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from result_backends import Write
from result_backends.testing.contract.helpers import listed
from tests.release import sample
from tests.release.databases import DATABASES
from tests.support.commands import run
from tests.support.runs import script
from tests.support.servers import STORES

pytestmark = pytest.mark.slow

SERVE = """
import json, sys
import result_backends
from result_backends import Backend, Write

assert result_backends.__file__.startswith(sys.prefix)
old = Backend.from_url(sys.argv[1])
for line in sys.stdin:
    try:
        answer = eval(line)
    except Exception as exc:
        answer = type(exc).__name__
    print(json.dumps(answer), flush=True)
"""


@pytest.fixture(params=DATABASES)
def url(request, release, database_of):
    if request.param == "redis-index" and release.format == 1:
        pytest.skip("this release has no index")
    return database_of(request.param).url


@pytest.fixture
def old(release, url, tmp_path, monkeypatch):
    """``old(expression)``: its value in a process of the release, or its error's name."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    with script(SERVE, url, python=release.python, cwd=tmp_path) as process:

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        assert ask("bool(old.health(30))") is True  # so that the tables are its own
        yield ask


def test_what_the_release_stores_reads_whole(release, url, opened, tmp_path):
    release.write_sample(url, tmp_path)
    expected = release.read_sample(url, tmp_path)
    backend = opened(url, **sample.settings(release.format, tmp_path))
    assert sample.read(release.format, backend) == expected
    run("migrate", "--url", url)
    assert sample.read(release.format, backend) == expected


def store_final_states(new, old, prefix):
    """Store a final state in each way that there is, and return the ids."""
    ways = "plain", "failed", "revoked", "tagged", "claimed", "many", "many-tagged", "taken-up"
    ids = {way: f"{prefix} {way}" for way in ways}
    assert new.mark_as_done(ids["plain"], "new")
    assert new.mark_as_failure(ids["failed"], KeyError("new"), extra={"worker": "w"})
    assert new.mark_as_revoked(ids["revoked"])
    assert new.mark_as_done(ids["tagged"], "new", name="render", tags=sample.tags(new, "a"))
    with new.claim(ids["claimed"]) as running:
        assert running.done("new")
    many = (
        Write(ids["many"], 1, "SUCCESS"),
        Write(ids["many-tagged"], 1, "FAILURE", tags=sample.tags(new, "a")),
    )
    assert all(new.store_many(many))
    assert old(f"old.mark_as_started({ids['taken-up']!r})") is True
    assert new.mark_as_done(ids["taken-up"], "new")
    return list(ids.values())


def check_that_they_stay(release, new, old, ids):
    def stored():
        return [meta.to_json() for meta in new.get_many(ids).values()]

    before = stored()
    writes = [
        "old.store_result(t, None, 'PENDING', if_absent=True)",
        "old.mark_as_started(t)",
        "old.mark_as_retry(t, OSError())",
        "old.mark_as_done(t, 'old')",
        "old.mark_as_done(t, 'old', if_state=['PENDING', 'STARTED'])",
        "old.mark_as_failure(t, OSError())",
        "old.mark_as_revoked(t)",
    ]
    if release.format > 1:
        tags = ["old"] if old("'tags' in old.capabilities") else None
        writes += [f"old.mark_as_done(t, 'old', tags={tags})", "bool(old.claim(t))"]
    for write in writes:
        assert old(f"[{write} for t in {ids}]") == [False] * len(ids), write
    for state in "STARTED", "SUCCESS":
        batch = f"[Write(t, 'old', {state!r}) for t in {ids}]"
        assert old(f"old.store_many({batch})") == [False] * len(ids)
    assert stored() == before
    states = [meta.status for meta in new.get_many(ids).values()]
    assert old(f"[old.get_task_meta(t).status for t in {ids}]") == states


def test_the_release_never_replaces_a_final_state(release, old, url, opened):
    new = opened(url)
    ids = store_final_states(new, old, "before")
    check_that_they_stay(release, new, old, ids)
    run("migrate", "--url", url)
    check_that_they_stay(release, new, old, ids + store_final_states(new, old, "after"))


@pytest.mark.parametrize("url", [*STORES, "redis-index"], indirect=True)
def test_they_share_tasks(release, old, url, opened):
    """Each check has ids of its own, so that one process of the release serves them all."""
    new = opened(url)
    check_that_a_write_of_the_release_ends_a_claim(old, new)
    if "journal" in new.capabilities:
        check_that_a_journal_outlives_its_writes_and_not_its_forget(old, new)
    if "listing" in new.capabilities:
        check_that_searches_find_what_the_release_wrote(release, old, new, url)
    check_that_one_of_two_racing_outcomes_wins(old, new)


def check_that_a_write_of_the_release_ends_a_claim(old, new):
    # On MongoDB an older write of an unfinished state leaves the claim in the document.
    for call in ["mark_as_revoked", "forget"] + ["mark_as_started"] * (new.store_name != "mongodb"):
        with new.claim(call) as running:
            assert old(f"old.get_task_meta('{call}').status") == "STARTED"
            assert old(f"old.{call}('{call}')") in (True, None)
            assert not running.done(1)


def check_that_a_journal_outlives_its_writes_and_not_its_forget(old, new):
    new.mark_as_started("t")
    assert all(new.emit("t", n) for n in range(20))
    assert old("old.mark_as_done('t', 1)") is True
    assert [entry.value for entry in new.stream("t", timeout=30)] == list(range(20))
    assert old("[old.forget('t'), old.mark_as_started('t')]") == [None, True]
    assert new.history("t") == []
    assert new.emit("t", "afresh")
    assert [(entry.seq, entry.value) for entry in new.history("t")] == [(1, "afresh")]


def check_that_searches_find_what_the_release_wrote(release, old, new, url):
    assert old("old.mark_as_failure('theirs', KeyError(), name='n', extra={'worker': 'w'})") is True
    assert old("old.mark_as_done('done', extra={'worker': 'w'})") is True
    new.mark_as_failure("ours", KeyError(), name="n", extra={"worker": "w"}, tags=["a"])
    leaves_worker = release.format == 1 and new.store_name == "mongodb"
    new.mark_as_started("passed on", extra=None if leaves_worker else {"worker": "w"})
    assert old("old.mark_as_failure('passed on', OSError())") is True
    if release.format == 1:  # only its payloads tell of workers and errors
        run("migrate", "--url", url)
    for _ in "as they are", "migrated":
        assert [(g.error_type, g.count) for g in new.failures()] == [
            ("KeyError", 2),
            ("OSError", 1),
        ]
        assert listed(new, worker="w", state="FAILURE") == ["ours", "theirs"]
        assert listed(new, tag="a") == ["ours"]
        run("migrate", "--url", url)
    assert listed(new, worker="w") == ["ours", "done", "theirs"]


def check_that_one_of_two_racing_outcomes_wins(old, new):
    ids = [str(n) for n in range(50)]
    with ThreadPoolExecutor() as pool:
        theirs = pool.submit(old, f"[old.mark_as_done(t, 'old') for t in {ids}]")
        ours = [bool(running and running.done("new")) for running in map(new.claim, ids)]
    assert [not won for won in theirs.result()] == ours
    results = [meta.result for meta in new.get_many(ids).values()]
    assert results == ["new" if won else "old" for won in ours]
