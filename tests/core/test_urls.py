import asyncio
import pickle
import subprocess
import sys
import traceback
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import quote

import pydantic
import pytest
import sqlalchemy
from hypothesis import given
from hypothesis import strategies as st

from result_backends import Backend, ConfigurationError, Linear, Schedule, urls
from result_backends._config import parsing


@pytest.mark.parametrize(
    ("spelling", "uri"),
    [
        (" REDIS://localhost/0\n", "redis://localhost/0"),
        ("rb+redis://:pw@[::1]:6380", "redis://:***@[::1]:6380"),
        (
            "redis+socket:///run/redis.sock?virtual_host=2",
            "redis+socket:///run/redis.sock?virtual_host=2",
        ),
        ("redis://pw@h", "redis://***@h"),
        ("postgres://u:pw@db/jobs", "postgresql://u:***@db/jobs"),
        ("rb+db+postgresql+psycopg://u@db/jobs", "postgresql+psycopg://u@db/jobs"),
        ("db+mysql://me@server:pw@db/jobs", "mysql://me%40server:***@db/jobs"),
        ("cache+memcached://a:11211;b:11211/", "memcached://a:11211;b:11211"),
        ("cache+pymemcache://a,b", "memcached://a;b"),
        ("mongodb://u:pw@a,b/jobs?replicaSet=rs", "mongodb://u:***@a,b/jobs?replicaSet=rs"),
        ("mongodb+srv://u:pw@cluster.example/jobs", "mongodb+srv://u:***@cluster.example/jobs"),
        ("mongodb://a:k==@h/?ssl=true&appName=@a@", "mongodb://a:***@h/?ssl=true&appName=%40a%40"),
        (
            "sentinel://:pw@a:1/2;sentinel://:pw@b:1/2?master_name=m",
            "sentinel://:***@a:1;b:1/2?master_name=m",
        ),
        (
            "redis://:a@h/0?expires=9;mongodb://u:b@d/j",
            "redis://:***@h/0?expires=9;mongodb://u:***@d/j",
        ),
        ("sqlite:////data/a b@c#d.db", "sqlite:////data/a%20b%40c%23d.db"),
    ],
)
def test_usual_spellings_open_without_any_io(spelling, uri):
    backend = Backend.from_url(spelling)
    assert backend.as_uri() == uri
    assert repr(backend).endswith(f" {uri}>")
    assert pickle.loads(pickle.dumps(backend)).as_uri() == uri


def test_with_no_url_the_environment_then_a_file(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RESULT_BACKEND_URL", "memory://")
    assert Backend.from_url().as_uri() == "memory://"
    monkeypatch.delenv("RESULT_BACKEND_URL")
    with Backend.from_url() as backend:
        monkeypatch.chdir("/")
        assert list(tmp_path.iterdir()) == []
        backend.mark_as_done("t")
        with pickle.loads(pickle.dumps(backend)) as elsewhere:
            assert elsewhere.get_task_meta("t").exists
    assert [path.name for path in tmp_path.iterdir()] == ["results.db"]


@pytest.mark.parametrize(
    ("url", "settings", "message"),
    [
        ("redsi://h", {}, "unknown URL scheme 'redsi'. Did you mean 'redis'"),
        ("localhost:6379", {}, "does not start with a scheme"),
        ("", {}, "does not start with a scheme"),
        ("redis://h:99999", {}, "port from 1 to 65535"),
        ("redis://h/zero", {}, "Redis database number"),
        ("redis://a;b", {}, "sentinel:// or redis\\+cluster://"),
        ("sentinel://a", {}, "master_name"),
        ("redis://h?ssl_cert_reqs=required", {}, "would be plain text"),
        ("rediss://h?ssl_cert_reqs=maybe", {}, "required, optional or none"),
        ("redis://h?colour=red", {}, "no option 'colour'"),
        ("redis://h?password=x", {}, "Put it in the user part"),
        ("redis://h?expire=60", {}, "Did you mean 'expires'"),
        ("mongodb://h?w=1&colour=red", {}, "colour"),
        ("sqlite://results.db", {}, "three slashes"),
        ("postgresql+asyncpg://h/d", {}, "not a supported postgresql driver"),
        ("memcached://u:p@h", {}, "cannot log in"),
        ("memory://;memory://;memory://", {}, "names 3 stores"),
        ("memory://", {"max_retry": 3}, "Did you mean 'max_retries'"),
        ("memory://?expires=soon", {}, "bad value for expires: expected a duration"),
        ("memory://", {"expires": -1}, "not negative"),
        ("memory://", {"expires": float("nan")}, "expected a duration"),
        ("memory://", {"max_retries": 1.5}, "whole number"),
        ("memory://", {"attempt_timeout": 0}, "more than 0"),
        ("memory://", {"always_retry": "perhaps"}, "true or false"),
        ("memory://", {"serializer": "jsn"}, "Did you mean 'json'"),
        ("memory://", {"compression": "rar"}, "zlib, bz2, lzma"),
        ("memory://", {"backoff": "linar"}, "Did you mean 'linear'"),
        ("memory://", {"retry_policy": {"interval_stp": 1}}, "Did you mean 'interval_step'"),
        ("memory://", {"on_event": "log"}, "a function"),
        ("memory://", {"on_event": asyncio.sleep}, "never awaited"),
    ],
)
def test_a_mistake_is_named_with_its_mend(url, settings, message):
    with pytest.raises(ConfigurationError, match=message):
        Backend.from_url(url, **settings)


def test_settings_from_the_query_and_keywords():
    query = "Expires=1h30m&always-retry=No&max_retries=inf&final_states=success,Done&backoff=1,2m"
    settings = Backend.from_url(f"memory://?{query}&namespace=url", namespace="keyword").settings
    assert (settings.expires, settings.always_retry, settings.namespace) == (5400, False, "keyword")
    assert (settings.final_states, settings.backoff) == ({"SUCCESS", "Done"}, Schedule([1, 120]))
    assert Backend.from_url("memory://", backoff=Linear).settings.backoff == Linear()


@pytest.mark.parametrize(
    "text",
    ["SUCCESS FAILURE", "success;failure", "[SUCCESS,FAILURE]", "['SUCCESS', 'FAILURE']"],
)
def test_final_states_in_other_usual_spellings(text):
    backend = Backend.from_url(f"memory://?final_states={quote(text)}")
    assert backend.settings.final_states == {"SUCCESS", "FAILURE"}


def test_a_misspelt_final_state_does_not_turn_the_guard_off():
    for slip, meant in ("SUCESS", "SUCCESS"), ("failed", "FAILURE"), ("REVOKE", "REVOKED"):
        with pytest.raises(ConfigurationError, match=f"Did you mean '{meant}'"):
            Backend.from_url("memory://", final_states=[slip])
    own = {"FAILED", "FAILURE", "Timed out"}
    assert Backend.from_url("memory://", final_states=own).settings.final_states == own


def test_settings_from_a_mapping_with_celerys_names():
    config = {
        "result_backend": "rb+memory://?max_retries=2",
        "result_backend_max_retries": 9,
        "result_backend_always_retry": False,
        "result_expires": timedelta(minutes=1),
        "result_backend_transport_options": {"global_keyprefix": "shop"},
        "broker_url": "not ours",
    }
    settings = Backend.from_config(config).settings
    assert (settings.max_retries, settings.always_retry) == (2, False)
    assert (settings.expires, settings.namespace) == (60, "shop")
    assert Backend.from_config({"CELERY_RESULT_BACKEND": "memory://"}).store_name == "memory"
    with pytest.raises(ConfigurationError, match="Did you mean 'always_retry'"):
        Backend.from_config({**config, "result_backend_allways_retry": True})


def test_a_celery_apps_transport_options_serve_a_plain_backend():
    options = {"visibility_timeout": 60, "record_pending": True, "retry_policy": {"timeout": 5}}
    config = {"RESULT_BACKEND_URL": "memory://", "result_backend_transport_options": options}
    backend = Backend.from_config(config)
    assert (backend.store_name, backend.settings.call_timeout) == ("memory", 5)
    assert Backend.from_config({**config, "result_backend": "sqlite://"}).store_name == "sqlite"
    with pytest.raises(ConfigurationError, match="Did you mean 'global_keyprefix'"):
        Backend.from_config({**config, "result_backend_transport_options": {"global_keyprefx": ""}})


def test_the_rest_of_the_query_goes_to_the_driver(shared_server, opened):
    server = shared_server("postgresql")
    opened(f"{server.url()}?expires=5&application_name=mine").get_task_meta("t")
    with server.client() as client:
        assert ("mine",) in client.execute(
            "SELECT application_name FROM pg_stat_activity"
        ).fetchall()


passwords = st.lists(
    st.sampled_from([*"#/?@%:;,&= []\\'", "%41", "é"]), min_size=1, max_size=4
).map(lambda marks: "".join(f"Zq{n}x{mark}" for n, mark in enumerate(marks)) + "Zq9x")
templates = st.sampled_from(
    [
        "redis://:{}@host:6379/0",
        "postgresql://user:{}@host/db?sslmode=require",
        "mongodb://user:{}@a:1,b:2/db",
        "sentinel://:{0}@a;sentinel://:{0}@b?master_name=m",
        "redis://:{0}@a/0;mysql://user:{0}@b/db",
    ]
)


@given(templates, passwords)
def test_an_encoded_password_works_and_never_shows(template, password):
    url = template.format(quote(password, safe=""))
    assert {tier.password for tier in urls.parse_tiers(url)} == {password}
    backend = Backend.from_url(url)
    described = backend.rb_engine.store.describe(OSError(f"{url} {password!r} {password}"))
    assert "Zq" not in f"{backend!r} {backend.settings!r} {backend.url!r} {described}"


@given(templates, passwords)
def test_a_raw_password_works_or_gets_a_hint_and_never_shows(template, password):
    url = template.format(password)
    try:
        shown = repr(Backend.from_url(url))
    except ConfigurationError as exc:
        shown = "".join(traceback.format_exception(exc))
        assert "percent-encode" in shown
    else:
        assert not set(password) & set("#/?@")
    assert "Zq" not in shown + urls.masked(url)


@pytest.mark.parametrize(
    ("module", "url", "extra"),
    [
        ("redis", "redis://", "redis"),
        ("pymongo", "mongodb://", "mongodb"),
        ("psycopg", "postgresql://", "postgresql"),
        ("pymysql", "mariadb://", "mysql"),
        ("pymemcache", "memcached://", "memcached"),
    ],
)
def test_a_missing_driver_names_its_extra(module, url, extra):
    script = f"""
import sys, result_backends
sys.modules[{module!r}] = sys.modules["psycopg2"] = None
result_backends.Backend.from_url({url!r})
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert f'pip install ".[{extra}]"' in error.splitlines()[-1]


def test_importing_loads_no_package_but_msgpack():
    script = """
import sys
before = set(sys.modules)
import result_backends
new = {name.partition(".")[0] for name in set(sys.modules) - before}
print(*sorted(n for n in new - sys.stdlib_module_names if not n.startswith(("_", "cython"))))
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"msgpack result_backends\n"


def test_a_sqlite_script_loads_only_what_it_uses():
    script = """
import sys, result_backends
result_backends.Backend.from_url("sqlite://").get_task_meta("t")
print(*sys.modules)
assert result_backends.tracking.Tracker is result_backends.Tracker
assert set(result_backends.__all__) <= set(dir(result_backends))
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "sql.sqlite" in loaded
    unused = "result_backends.aio", "result_backends.tracking", ".tiered", ".mysql", ".postgresql"
    assert [name for name in unused if name in loaded] == []


def test_a_first_wait_imports_nothing():
    """A fork or a signal handler that met it half way would hang or fail."""
    script = """
import sys, result_backends
backend = result_backends.Backend.from_url("memory://")
backend.mark_as_done("t")
before = set(sys.modules)
backend.wait("t"), backend.list_tasks(), backend.emit("t", 1), backend.close()
assert set(sys.modules) == before, set(sys.modules) - before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_another_package_adds_a_scheme(tmp_path, monkeypatch):
    (tmp_path / "plug-1.dist-info").mkdir()
    (tmp_path / "plug-1.dist-info/METADATA").write_text("Name: plug\nVersion: 1\n")
    (tmp_path / "plug-1.dist-info/entry_points.txt").write_text(
        "[result_backends.stores]\nplug = result_backends.stores.memory:MemoryBackend\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert Backend.from_url("plug://?expires=5").settings.expires == 5


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        (("", 1, "SUCCESS"), {}, ValueError, "a task id has 1 to 255 characters, not 0"),
        (("x" * 256, 1, "SUCCESS"), {}, ValueError, "not 256"),
        ((7, 1, "SUCCESS"), {}, TypeError, "a task id is a string, not int"),
        (("t", 1, " "), {}, ValueError, "a state has 1 to 100"),
        (("t", "SUCCESS", {}), {}, TypeError, "a state is a string, not dict"),
        (("t", 1, "SUCCESS", 5), {}, TypeError, "a traceback is a string"),
        (("t", 1, "SUCCESS"), {"extra": [1]}, TypeError, "extra is a dict"),
        (("t", 1, "SUCCESS"), {"expires": "never ever"}, ValueError, "bad value for expires"),
        (("t", 1, "SUCCESS"), {"if_absent": True, "if_state": "X"}, ValueError, "not both"),
    ],
)
def test_a_bad_argument_stores_nothing(result_backend, arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        result_backend.store_result(*arguments, **keywords)
    assert result_backend.count_by_state() == {}


def test_ordinary_variations_of_arguments(result_backend):
    task_id = uuid.UUID(int=1)
    result_backend.store_result(task_id, 1, " success ")
    assert result_backend.get_many([task_id])[str(task_id)].status == "SUCCESS"
    with pytest.raises(TypeError, match="wrap it in a list"):
        result_backend.get_many("abc")


class TestAsPeopleTypeIt:
    @pytest.mark.parametrize(
        ("typed", "meant"),
        [
            ('"redis://h/1"', "redis://h/1"),
            ("'redis://:p@h/1'  # the cache", "redis://:***@h/1"),
            ("\ufeffredis://h/1\r\n", "redis://h/1"),
            ("redis://h/1 # local", "redis://h/1"),
            ("sqlite:///a.db # local", "sqlite:///a.db"),
            ("sqlite:///a%20%23b.db", "sqlite:///a%20%23b.db"),
            ("sqlite://:memory:", "sqlite:///:memory:"),
            ("valkeys://h/1", "rediss://h/1"),
            ("postgis://u@h/d", "postgresql://u@h/d"),
            ("cosmosdbsql://:a2V5@a.example:443", "cosmos://:***@a.example:443"),
            (
                "AccountEndpoint=https://a.example:443/;AccountKey=a/+5;",
                "cosmos://:***@a.example:443",
            ),
            ("cache+memcached://unix:/run/m.sock", "memcached:///run/m.sock"),
            (Path("/data/a #1?.db"), "sqlite:////data/a%20%231%3F.db"),
            (sqlalchemy.URL.create("postgresql", "u", "p@/", "h"), "postgresql://u:***@h"),
            (pydantic.RedisDsn("redis://:p@h:1/2"), "redis://:***@h:1/2"),
        ],
    )
    def test_a_url_means_what_was_meant(self, typed, meant):
        backend = Backend.from_url(typed)
        assert backend.as_uri() == meant
        assert backend.url.password in (None, "p", "p@/", "a2V5", "a/+5")

    @pytest.mark.parametrize(
        ("typed", "cause"),
        [
            ("sqlite:///a.db&expires=1h", "& before its first setting"),
            ("sqlite:///file::memory:", "file: URI"),
            ("sqlite:///C:\\data\\a.db", "Windows path"),
            (r"sqlite:///\\host\share\a.db", "Windows path"),
            (r"sqlite:///.\data\a.db", "Windows path"),
            ("redis://u:12 #3@h", "stray #"),
            ("AccountEndpoint=https://a.example/", "AccountKey"),
            (Path("redis://h"), "give a URL as a string"),
            ("postgresql+asyncpg://u:p@h/d", r"postgresql://u:\*\*\*@h/d"),
        ],
    )
    def test_or_the_error_names_the_cause(self, typed, cause):
        with pytest.raises(ConfigurationError, match=cause):
            Backend.from_url(typed)

    @pytest.mark.parametrize("name", ["a.db # local", "a.db&expires=1h"])
    def test_a_file_of_an_odd_name_that_holds_results_stays_in_use(self, tmp_path, opened, name):
        opened(tmp_path / name).mark_as_done("t", 1)
        with pytest.warns(UserWarning, match="using a file that exists"):
            assert opened(f"sqlite:///{tmp_path}/{name}").get_task_meta("t").result == 1

    def test_a_folder_is_no_sqlite_file(self, opened):
        assert "is a folder" in opened("sqlite:///.").health().cause

    def test_plus_is_a_space_for_a_driver_and_itself_for_us(self):
        backend = Backend.from_url("postgresql://h/d?options=-c+a%2Bb&namespace=x+y")
        assert (backend.url.query, backend.settings.namespace) == ((("options", "-c a+b"),), "x+y")

    def test_of_several_postgresql_hosts_the_one_that_answers_is_used(self, url_of, opened):
        url = url_of("postgresql").replace("@", "@127.0.0.1:1,")
        assert opened(url).mark_as_done("t")

    @pytest.mark.parametrize(
        ("typed", "seconds"),
        [("PT1H", 3600), ("P1DT30M", 88200), ("01:00:00", 3600), ("1 day, 0:00:01.5", 86401.5)],
    )
    def test_durations(self, typed, seconds):
        assert Backend.from_url("memory://", expires=typed).settings.expires == seconds

    @pytest.mark.parametrize("typed", ["P1M", "P1Y", "01:30", "P", "1M", " 1.5 M", "1M15d"])
    def test_a_duration_that_is_ambiguous_is_refused(self, typed):
        with pytest.raises(ConfigurationError, match="bad value for expires"):
            Backend.from_url("memory://", expires=typed)

    @pytest.mark.parametrize("typed", ["90m", "PT90M", "1H30M", "89M60S", "90 MIN", "90 Minutes"])
    def test_a_duration_that_can_only_be_minutes(self, typed):
        assert Backend.from_url("memory://", expires=typed).settings.expires == 5400

    def test_a_size_as_kubernetes_writes_it(self):
        settings = Backend.from_url("memory://", max_result_bytes="10Mi").settings
        assert settings.max_result_bytes == 10 * 2**20

    def test_times(self):
        new_year = datetime(2026, 1, 1, tzinfo=UTC)
        for typed in "1767225600", 1767225600, "1767225600000", "2026-01-01", new_year.date():
            assert parsing.moment(typed) == new_year
        yesterday = parsing.moment("Yesterday")
        assert timedelta(1) <= datetime.now(UTC) - yesterday < timedelta(2, 60)
        assert yesterday.time() == new_year.time()
        backend = Backend.from_url("memory://")
        backend.mark_as_done("t")
        for age in "1h", timedelta(hours=1), "90 minutes ago", "yesterday":
            assert [len(backend.list_tasks(**{k: age}).items) for k in ("since", "until")] == [1, 0]
        with pytest.raises(ValueError, match="bad value for since"):
            backend.list_tasks(since="25:00:00")
