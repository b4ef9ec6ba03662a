import re
import signal
import socket
import threading
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from unittest.mock import patch

import pytest
from rich.cells import cell_len

from result_backends import Backend, TaskStuck, Write
from result_backends._config import parsing
from result_backends._runtime import clock
from result_backends.cli import output
from result_backends.testing.contract.helpers import eventually
from tests.support import bulk
from tests.support.commands import on_terminal, run, run_json, start
from tests.support.servers import PASSWORD, SERVERS, free_port

HOSTILE = "[red]a[/red] :smile: \x1b[2J\x1b]0;x\x07\x9b\r\n\u202e\ud800"
READING = [["get", "t"], ["wait", "t"], ["list"], ["stats"], ["health"]]
CHANGING = [["forget", "t"], ["sweep", "--older-than", "1h"], ["purge"]]


def at(moment):
    return patch.object(clock, "now", return_value=round(moment.timestamp() * 1e6))


def ago(**age):
    return at(datetime.now(UTC) - timedelta(**age))


@pytest.fixture
def here(tmp_path, monkeypatch, opened):
    """The store that a command opens when it is given no URL."""
    monkeypatch.chdir(tmp_path)
    backend = opened(f"sqlite:///{tmp_path}/results.db")
    backend.health()
    return backend


def listed(*arguments):
    return [task["task_id"] for task in run_json("list", *arguments)["items"]]


def test_every_command_works_on_every_store(backend, url):
    with ago(hours=1):
        backend.mark_as_started("stuck")
    backend.mark_as_done("done", {"pages": 3})
    assert run_json("get", "done", "--url", url)["result"] == {"pages": 3}
    assert run_json("wait", "done", "--url", url)["source"] == backend.store_name
    assert run_json("health", "--url", url)["status"] == "healthy"
    assert run_json("purge", "--url", url)["expired"] == 0
    if "listing" in backend.capabilities:
        assert listed("--url", url) == ["done", "stuck"]
        assert run_json("stats", "--url", url)["stuck"] == 1
        assert run("sweep", "--older-than", "30m", "--url", url).stdout == "stuck\n"
    else:
        assert "cannot list its records" in run("list", "--url", url, code=1).stderr
    run("forget", "done", "--url", url)
    assert not backend.get_task_meta("done").exists


def test_the_url_comes_from_either_side_of_the_command_or_the_environment(here, url_of, opened):
    other = url_of("sqlite")
    opened(other).mark_as_done("t", "there")
    here.mark_as_done("t", "here")
    assert "'here'" in run("get", "t").stdout
    assert "'there'" in run("get", "t", RESULT_BACKEND_URL=other).stdout
    assert "'there'" in run("--url", other, "GET", "t", RESULT_BACKEND_URL="memory://").stdout
    assert '"there"' in run("--json", f"--url={other}", "get", "t").stdout


def test_get_shows_a_failure_whole(here):
    with at(datetime(2026, 3, 1, 12, tzinfo=UTC)):
        here.mark_as_started("t", name="render")
    with at(datetime(2026, 3, 1, 12, 1, 5, tzinfo=UTC)):
        here.mark_as_failure("t", KeyError("page"), "one\n\ttwo\n", extra={"u": 7}, expires=None)
    assert run("get", "t").stdout.splitlines() == [
        "id        t",
        "state     FAILURE",
        "name      render",
        "created   2026-03-01 12:00:00Z",
        "started   2026-03-01 12:00:00Z",
        "finished  2026-03-01 12:01:05Z",
        "run time  1m05s",
        "expires   never",
        "source    sqlite",
        "extra     {'u': 7}",
        "result    KeyError: 'page'",
        "  one",
        "      two",
    ]
    task = run_json("get", "t")
    assert task["result"] == {"type": "KeyError", "module": "builtins", "message": "'page'"}
    assert task["date_done"] == "2026-03-01T12:01:05+00:00"


def test_get_tells_unknown_from_queued(here):
    here.store_result("queued", None, "PENDING")
    assert run("get", "nope", code=3).stderr == "Error: unknown or expired: 'nope'\n"
    assert [task["exists"] for task in run_json("get", "queued", "nope", code=3)] == [True, False]


def test_any_stored_value_prints(here):
    deep = []
    for _ in range(900):
        deep = [deep]
    odd = [float("nan"), {(1, 2): b"\xff", None: {2, 1}}, Decimal("1.10"), date(2026, 3, 1)]
    here.mark_as_done("odd", [*odd, timedelta(minutes=1), 2**80, 2**20000])
    here.mark_as_done("deep", deep)
    assert run_json("get", "odd")["result"] == [
        *("NaN", {"[1, 2]": "/w==", "null": [1, 2]}, "1.10", "2026-03-01"),
        *(60, 2**80, hex(2**20000)),
    ]
    assert listed() == ["deep", "odd"]
    for command in ["get", "odd", "deep"], ["list"]:
        assert "unprintable" not in run(*command).stdout


def test_an_undecodable_result_hides_nothing_else(here, opened):
    opened(here.as_uri(), serializer="pickle").mark_as_done("t", 1, name="render")
    done = run("get", "t", code=1)
    assert "render" in done.stdout
    assert "written with pickle" in done.stderr
    assert "(cannot decode)" in run("list").stdout
    assert run_json("get", "t", "--url", f"{here.as_uri()}?accept=pickle")["result"] == 1


def test_stored_text_stays_text(here):
    here.store_result(HOSTILE, ValueError(HOSTILE), HOSTILE, HOSTILE, name=HOSTILE)
    sweep = ["sweep", "--older-than", "0", "--state", HOSTILE, "--dry-run"]
    for command in ["get", HOSTILE], ["list"], ["stats"], sweep, ["forget", HOSTILE]:
        text = run(*command).stdout
        assert r"[red]a[/red] :smile: \x1b[2J\x1b]0;x\x07\x9b\r\n\u202e\ud800" in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("env", "coloured"),
    [
        ({}, False),
        ({"FORCE_COLOR": "1"}, True),
        ({"FORCE_COLOR": "1", "NO_COLOR": "1"}, False),
        ({"FORCE_COLOR": "1", "TERM": "dumb"}, False),
    ],
)
def test_get_colours_as_the_environment_says(here, env, coloured):
    here.mark_as_done("t")
    assert ("\x1b[32mSUCCESS" in run("get", "t", **{"TERM": "xterm", **env}).stdout) == coloured


def test_a_narrow_terminal_keeps_ids_whole_and_a_pipe_gets_everything(here):
    task_id = "3f2b8c1e-0a52-4a8e-9f47-6f1d2c7b9e10"
    here.mark_as_done(task_id, "长" * 90, name="[b]render")
    here.mark_as_failure("\x1b[2J", ValueError("\x1b[2J"))
    for columns, header in (80, "id state name result"), (50, "id state"):
        screen = on_terminal("list", "--url", here.as_uri(), columns=columns)
        assert "\x1b[32mSUCCESS" in screen
        lines = re.sub(r"\x1b\[\d+m", "", screen).splitlines()
        assert " ".join(lines[0].split()) == header
        assert (len(lines), lines[2].split()[0]) == (3, task_id)
        assert all(line.isprintable() and cell_len(line) <= columns for line in lines)
    piped = run("list", COLUMNS="40").stdout.splitlines()
    assert piped[2].split()[:3] + piped[2].split()[-1:] == [
        *(task_id, "SUCCESS", "[b]render", repr("长" * 90))
    ]


def test_an_ascii_pipe_that_closes_early_is_no_error_to_show(here):
    here.store_many(Write(f"作业{n}", "x" * 100, "SUCCESS") for n in range(2000))
    arguments = "list", "--limit", "2000", "--url", here.as_uri()
    with start(*arguments, PYTHONIOENCODING="latin-1") as process:
        assert r"\u4f5c\u4e1a" in process.stdout.readline() + process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == ""


def test_wait_ends_with_the_tasks_outcome(here):
    here.mark_as_started("slow")
    here.mark_as_revoked("revoked")
    assert "'slow' not ready after 0.05 s" in run("wait", "slow", "--timeout=50ms", code=5).stderr
    assert run("wait", "revoked", code=4).stderr == "Error: did not succeed: 'revoked'\n"

    def finish_once_waited_for():
        eventually(lambda: any(t.name.endswith("-watcher") for t in threading.enumerate()))
        here.mark_as_done("slow", 7)

    worker = threading.Thread(target=finish_once_waited_for)
    worker.start()
    assert run_json("wait", "slow", "--timeout", "1m")["result"] == 7
    worker.join()


def test_ctrl_c_ends_a_wait(here):
    with start("wait", "t", "--url", here.as_uri()) as process:
        assert process.stderr.readline() == "Waiting for what is not stored yet: 't'\n"
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("Error: interrupted\n", 130)


def test_list_filters_and_pages(here):
    with at(datetime(2020, 3, 1, 12, tzinfo=UTC)):
        here.mark_as_done("old", name="render", expires=None)
    with ago(hours=2):
        here.mark_as_failure("failed", ValueError())
    with ago(minutes=10):
        here.store_result("custom", None, "Half Done", name="render")
    assert listed() == ["custom", "failed", "old"]
    assert listed("--state", " failure, Success") == ["failed", "old"]
    assert listed("--state", "HALF DONE", "--state", "success") == ["custom", "old"]
    assert listed("--name", "render") == ["custom", "old"]
    assert listed("--since", "30m") == ["custom"]
    assert listed("--since", "1 Day ago", "--until", "1h") == ["failed"]
    assert listed("--since", "2020-03-01", "--until", "2020-03-01t12:00:01z") == ["old"]
    assert listed("--since", "9999999w", "--until", "2020-03-01 13:00+01:00") == []
    first = run("list", "--limit", 2)
    assert len(first.stdout.splitlines()) == 3
    assert listed("--cursor", first.stderr.split()[-1]) == ["old"]
    assert "Did you mean 'success'?" in run("list", "--state", "sucess").stderr


def test_stats(here):
    assert run_json("stats")["success_rate"] is None
    assert "total      0" in run("stats").stdout
    moment = datetime.now(UTC) - timedelta(hours=1)
    with at(moment):
        here.store_many(Write(f"t{n}", None, "STARTED") for n in range(23))
    for n in range(20):
        with at(moment + timedelta(seconds=n + 1)):
            here.mark_as_done(f"t{n}")
    with at(moment + timedelta(seconds=90)):
        here.mark_as_failure("t20", ValueError())
    here.mark_as_started("t21")
    here.mark_as_revoked("revoked")
    assert run_json("stats") == {
        "total": 24,
        "counts": {"FAILURE": 1, "REVOKED": 1, "STARTED": 2, "SUCCESS": 20},
        "success_rate": 20 / 21,
        "run_time": {"tasks": 20, "median": 10, "p95": 19, "max": 20},
        "failed_run_time": {"tasks": 1, "median": 90, "p95": 90, "max": 90},
        "stuck": 1,
        "stuck_after": 1800,
    }
    assert run("stats", "--stuck-after", "2h").stdout.splitlines()[-4:] == [
        "success rate  95.2% (20 of 21)",
        "run time      median 10s, p95 19s, max 20s (20 tasks)",
        "failed after  median 1m30s, p95 1m30s, max 1m30s (1 task)",
        "stuck         0 (STARTED, with no update for 2h)",
    ]


def test_forget_says_which_ids_it_did_not_find(here):
    here.mark_as_done("t")
    done = run("forget", "nope", "t", code=3)
    assert (done.stdout, "'nope'" in done.stderr) == ("Forgot t (SUCCESS).\n", True)
    assert run_json("forget", "t", code=3) == {"task_id": "t", "existed": False}


def test_sweep_and_its_dry_run(here):
    with ago(hours=1):
        here.mark_as_started("stuck")
        here.store_result("halfway", None, "PROGRESS")
    here.mark_as_started("alive")
    sweep = "sweep", "--older-than", "30 Minutes"
    assert run_json(*sweep, "--dry-run") == {"dry_run": True, "task_ids": ["stuck"]}
    assert here.count_by_state() == {"PROGRESS": 1, "STARTED": 2}
    assert (
        run(*sweep).stderr
        == "Passed over 1 task; add --state PROGRESS.\nFailed 1 task with no update for 30m.\n"
    )
    assert isinstance(here.get_task_meta("stuck").result, TaskStuck)
    assert run(*sweep, "--state", "progress").stdout == "halfway\n"


def test_purge_and_its_dry_run(here):
    here.mark_as_done("kept", expires=None)
    bulk.fill(here, 600, expired=True)
    for _ in range(2):
        assert run("purge", "--dry-run").stdout == "Would remove 600 expired records.\n"
    assert run_json("purge") == {"dry_run": False, "expired": 600}
    assert (here._count_expired(), listed()) == (0, ["kept"])


def test_health_has_an_exit_code_for_each_status(here):
    dead = f"redis://:{PASSWORD}@127.0.0.1:{free_port()}/0"
    assert run("health").stdout.split()[3:5] == ["sqlite", "healthy"]
    done = run("health", "--url", f"{dead};{here.as_uri()}", code=6)
    assert re.search(r"hot: redis +unhealthy", done.stdout)
    assert re.search(r"is degraded: hot tier: .*refused", done.stderr)
    report = run_json("health", "--url", f"memory://;{dead}", code=1)
    assert [tier["status"] for tier in report["tiers"]] == ["healthy", "unhealthy"]


def test_an_error_masks_each_tiers_password_and_nothing_else():
    url = f"memcached://127.0.0.1:{free_port()};redis://:{PASSWORD}@127.0.0.1:{free_port()}/0"
    assert url.replace(PASSWORD, "***") in run("list", "--url", url, code=1).stderr


@pytest.mark.parametrize("command", READING + CHANGING, ids=lambda command: command[0])
def test_a_mistyped_path_creates_nothing(command, tmp_path):
    done = run(*command, "--url", f"sqlite:///{tmp_path}/typo.db", code=1)
    assert f"there is no file {tmp_path}/typo.db" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_mistyped_namespace_creates_nothing_unless_the_url_asks(url_of):
    url = url_of("postgresql")
    for command in READING:
        assert "has no table" in run(*command, "--url", url, code=1).stderr
    assert listed("--url", f"{url}&create_schema=true") == []


@pytest.mark.slow
@pytest.mark.parametrize("silent", [False, True], ids=["refusing", "silent"])
@pytest.mark.parametrize("store", SERVERS)
def test_a_dead_server_is_one_line_and_no_long_wait(store, silent):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if silent:
            listener.listen(50)
        url = SERVERS[store]().url(listener.getsockname()[1])
        # One for each way in which a command opens its store.
        processes = [start(*each, "--url", url) for each in (["wait", "t"], ["list"], ["health"])]
        try:
            # The library's own default would go on for 30 s.
            errors = [process.communicate(timeout=25)[1] for process in processes]
        finally:
            for process in processes:
                process.kill()
    assert [process.returncode for process in processes] == [1, 1, 1]
    for error in errors:
        assert re.fullmatch(r"Error: .*127\.0\.0\.1.*\n", error)
        assert PASSWORD not in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lst"], "No such command 'lst'"),
        (["resume", "t"], "Did you mean 'retry --workflow'?"),
        (["--json", "Delete", "t"], "Did you mean 'forget'?"),
        (["forget", "--until", "1M"], "could mean months or minutes"),
        (["list", "--since", "1M ago"], "could mean months or minutes"),
        (["sweep", "--older-than", "1M"], "could mean months or minutes"),
        (["--json"], "Missing command"),
        (["get"], "Missing argument"),
        (["get", "x" * 256], "1 to 255 characters"),
        (["wait", "t", "--timeout", "soon"], "a duration such as 90s"),
        (["list", "--since", "March"], "an age such as 30m"),
        (["list", "--state", " "], "a state has 1 to 100"),
        (["list", "--name", ""], "a name has 1 to 255"),
        (["list", "--limit", "0"], "--limit"),
        (["list", "--cursor", "x"], "bad cursor"),
        (["sweep", "--older-than", "soon"], "expected a duration"),
        (["sweep", "--older-than", "1h", "--state", "success"], "SUCCESS has finished"),
        (["health", "--timeout", "0"], "more than 0 seconds"),
        (["list", "--url", "results.db"], "does not start with a scheme"),
        (["list", "--url", ""], "does not start with a scheme"),
        (["list", "--url", "memory://?expire=1"], "Did you mean 'expires'"),
        (["list", "--url", f"redis://:{PASSWORD}#@127.0.0.1"], "percent-encode"),
        (["list", f"redis://127.0.0.1?password={PASSWORD}"], "a URL is in the wrong place"),
        ([f"redis://:{PASSWORD.lower()}@127.0.0.1", "list"], "a URL is in the wrong place"),
        (["backoff", "obn"], "Did you mean 'oban'"),
        (["backoff", "linear", "stride=1"], "Its parameters: start, step, maximum"),
        (["backoff", "linear", "step=-1"], "Linear step"),
        (["backoff", "schedule"], "one or more delays"),
        (["backoff", "1e308,1e308"], "too long to add up"),
    ],
)
def test_bad_usage_is_one_line_that_names_the_cause(arguments, message):
    done = run(*arguments, code=2)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert message in done.stderr


@pytest.mark.parametrize("command", ["list", "forget"])
def test_a_pattern_given_as_a_name_is_pointed_to_its_option(here, command):
    here.mark_as_done("t", name="shop.pay")
    assert "use --name-like" in run(command, "--name", "shop.*").stderr
    assert "--name-like" not in run(command, "--name", "shop").stderr


def test_another_word_for_a_state_gets_a_suggestion(here):
    assert "Did you mean 'revoked'?" in run("list", "--state", "cancelled").stderr


@pytest.mark.parametrize("command", [["workflow"], ["get"], ["cancel", "--workflow"]])
def test_the_start_of_an_id_is_told_from_a_whole_one(here, command):
    whole = "6f1c2a9e-0c2e-41d7-90ab-7be0c4d1f3a5"
    assert "Give the whole id" in run(*command, whole[:8], code=3).stderr
    assert "whole id" not in run(*command, whole, code=3).stderr


@pytest.mark.parametrize("choice", [["running", "queued", "between", "done"], ["--all", "--yes"]])
def test_cancel_says_which_tasks_go_on_running(here, choice):
    here.mark_as_started("running")
    here.store_result("queued", None, "PENDING")
    here.mark_as_retry("between", KeyError("k"))
    here.mark_as_done("done")
    assert "1 task is running, and would go on" in run("cancel", "--dry-run", *choice).stderr
    assert run("cancel", *choice).stderr.splitlines()[-1] == (
        "1 task was running, and goes on until it ends or checks for a cancellation: 'running'."
    )
    assert "was running" not in run("cancel", *choice).stderr


def test_cancel_offers_to_kill_where_it_has_the_app(here):
    here.mark_as_started("t")
    with patch("result_backends.cli.projects.app_of", return_value=object()):
        assert "'cancel --terminate ID' kills" in run("cancel", "--workflow", "t").stderr


def test_a_url_given_as_an_id_keeps_its_password():
    url = f"redis://:{PASSWORD}@127.0.0.1/0"
    assert "redis://:***@" in run("get", url, "--url", "memory://", code=3).stderr


def test_an_unforeseen_error_is_one_line_too():
    with patch.object(Backend, "get_many", side_effect=OSError("a\nb")):
        assert run("get", "t", "--url", "memory://", code=1).stderr == "Error: OSError: a\\nb\n"


def test_backoff_shows_obans_table_and_its_total():
    lines = run("backoff", "Oban").stdout.splitlines()
    assert [lines[1 + n].split()[:3] for n in (1, 5, 10, 15, 20)] == [
        ["1", "17s", "18s"],
        ["5", "47s", "51s"],
        ["10", "17m19s", "19m02s"],
        ["15", "9h06m", "10h01m"],
        ["20", "12d03h", "13d08h"],
    ]
    assert lines[-1] == "21 attempts wait 24d06h to 26d16h in all."


@pytest.mark.parametrize(
    "name", ["60,120,300", "1m 2m 5m", "schedule 1m, 2m, 5m", "Schedule([60,120,300])"]
)
def test_backoff_repeats_a_schedules_last_delay(name):
    delays = run_json("backoff", *name.split())["delays"]
    assert [(row["least"], row["total_greatest"]) for row in delays] == [
        *((60, 60), (120, 180), (300, 480), (300, 780))
    ]


def test_backoff_takes_a_curves_parameters():
    arguments = "backoff", "exponential", "Base=1s", "maximum=3", "--retries", 3
    for jitter, least in ("on", 0), ("off", 6):
        last = run_json(*arguments, f"jitter={jitter}")["delays"][-1]
        assert (last["attempt"], last["total_least"], last["total_greatest"]) == (3, least, 6)


def test_backoff_takes_its_words_in_one_argument():
    delays = run_json("backoff", "linear start=1s step=2 minutes", "--retries", 2)["delays"]
    assert [row["least"] for row in delays] == [1, 121]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0s"), (0.01, "10ms"), (0.9999, "1s"), (59.99, "1m"), (3599.9, "1h"), (90061, "1d01h")],
)
def test_a_printed_duration_can_be_typed_back(seconds, text):
    assert output.span(seconds) == text
    assert parsing.duration(text) == pytest.approx(seconds, rel=0.01)


def test_a_file_that_an_imported_module_leaves_open_is_flushed(tmp_path):
    log = tmp_path / "log"
    source = f"file = open({str(log)!r}, 'w')\nfile.write('kept')\ndef cycle(): ...\n"
    (tmp_path / "chatty.py").write_text(source)
    with start(
        "health", "--url", "memory://", "--import", "chatty", PYTHONPATH=tmp_path
    ) as command:
        command.communicate()
    assert log.read_text() == "kept"
