"""The Cosmos DB store, through the real SDK, against a local server behind a proxy."""

import json
import multiprocessing
import pickle
import subprocess
import sys
import uuid
from base64 import b64encode
from contextlib import ExitStack
from unittest.mock import Mock, patch
from urllib.parse import quote

import pytest
from azure.core.pipeline.transport import HttpRequest
from azure.cosmos import CosmosClient, PartitionKey
from celery import chord

from result_backends import (
    Backend,
    BackendError,
    BackendGetMetaError,
    BackendStoreError,
    ConfigurationError,
    ResultTooLarge,
    Write,
)
from result_backends._model import Change, Record
from result_backends._runtime import clock, deadline
from result_backends._upkeep.migrating import convert_old_records
from result_backends.stores.cosmos import CosmosBackend, account, container, items, transport
from result_backends.testing import BackendContract
from result_backends.testing.contract.helpers import together
from tests.release.golden_files import GOLDEN
from tests.stores.test_moving_tasks import assert_sees_all, moving
from tests.support.celery_workers import broker_config, worker
from tests.support.cosmos_server import KEY, Cosmos, Proxy
from tests.support.servers import free_port, started

#: For tests that open no connection.
UNUSED = f"cosmos://:{quote(KEY, safe='')}@127.0.0.1:1"


@pytest.fixture(autouse=True)
def _stay_on_loopback(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def server():
    with ExitStack() as stack:
        yield started(stack, Cosmos())


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def url(server, proxy):
    return f"{server.url(proxy.port)}&namespace=t{uuid.uuid4().hex[:12]}"


class TestContract(BackendContract):
    """Takes ``backend`` from conftest.py, on the URL above."""


def test_celery_runs_a_chord_on_it(url, shared_server):
    config = {**broker_config(shared_server("redis")), "result_backend": f"rb+{url}"}
    with worker(config) as app:
        header = [app.signature("add", args=[n, n]) for n in range(3)]
        assert chord(header, app.signature("echo"), app=app).delay().get(timeout=90) == [0, 2, 4]


def test_it_serves_as_a_durable_tier(url, url_of, opened):
    assert opened(url).mark_as_done("t", 1)
    backend = opened(f"{url_of('sqlite')};{url}&retry_forbidden=true")
    assert [backend.get_task_meta("t").source for _ in range(2)] == ["cosmos", "sqlite"]
    assert not backend.mark_as_started("t")


@pytest.fixture
def ready(url, opened):
    """``ready(**settings)``: a connected backend that notes its sleeps in ``slept``."""

    def make(**settings):
        backend = opened(url, **settings)
        backend.get_task_meta("connect")
        assert backend.rb_engine.store.skew("connect")  # so that a write's first request is its own
        backend.slept = []
        backend._sleep = backend.slept.append
        return backend

    return make


@pytest.fixture
def client(proxy):
    with CosmosClient(f"http://127.0.0.1:{proxy.port}/", KEY, enable_endpoint_discovery=False) as c:
        yield c


@pytest.mark.parametrize(("refusal", "width"), [(None, 1000), (400, 2 * 10**6), (403, 2 * 10**6)])
def test_it_tells_the_time_in_seconds_only_if_the_query_is_refused(ready, proxy, refusal, width):
    backend = ready()
    proxy.inject(refusal, times=None, method="POST")
    before, (earliest, latest), after = clock.now(), backend._server_time("t"), clock.now()
    assert (earliest <= after, before <= latest, latest - earliest) == (True, True, width)


def container_of(backend):
    with backend._rb_container.attempt() as proxy:
        return proxy


def status(code, substatus=None):
    return {"answer": code, "headers": {"x-ms-substatus": substatus} if substatus else {}}


CALLS = {
    "write": lambda backend: backend.mark_as_done("new", 1),
    "read": lambda backend: backend.get_task_meta("old").exists,
    "bulk": lambda backend: backend.get_many(["old", "unknown"])["old"].exists,
    "list": lambda backend: len(backend.list_tasks().items) == 1,
    "forget": lambda backend: backend.forget("old") or not backend.get_task_meta("old").exists,
}


class TestStatuses:
    @pytest.mark.parametrize("call", CALLS)
    @pytest.mark.parametrize(
        "fault",
        [
            *map(status, [408, 410, 429, 449, 503]),
            *(status(403, 3), status(403, 1008), status(404, 1002)),
            *map(status, ["reset", "cut"]),
        ],
        ids=str,
    )
    def test_a_transient_fault_costs_one_retry_each(self, ready, proxy, fault, call):
        backend = ready()
        backend.mark_as_started("old")
        injected = proxy.inject(**fault, times=2)
        assert CALLS[call](backend)
        assert injected.hits == len(backend.slept) == 2

    @pytest.mark.parametrize("call", CALLS)
    @pytest.mark.parametrize(
        "fault", [*map(status, [400, 401, 403, 500]), status(404, 1003)], ids=str
    )
    def test_a_permanent_fault_gets_one_request(self, ready, proxy, fault, call):
        backend = ready()
        injected = proxy.inject(**fault, times=None)
        with pytest.raises(BackendError) as raised:
            CALLS[call](backend)
        assert (injected.hits, raised.value.attempts, raised.value.transient) == (1, 1, False)
        assert raised.value.__cause__.status_code == fault["answer"]

    def test_404_is_an_absent_record_to_a_read_and_an_error_to_a_create(self, ready, proxy):
        backend = ready()
        backend.mark_as_done("another")
        injected = proxy.inject(404, times=None)
        assert not backend.get_task_meta("t").exists
        with pytest.raises(BackendStoreError):
            backend.mark_as_done("t")
        assert (injected.hits, backend.slept) == (2, [])

    def test_413_is_too_large_and_leaves_the_old_record(self, ready, proxy):
        backend = ready()
        backend.mark_as_started("t", "old")
        injected = proxy.inject(413, times=None, method="PUT")
        with pytest.raises(ResultTooLarge, match="Cosmos DB accepts"):
            backend.mark_as_done("t", "new")
        assert (injected.hits, backend.get_task_meta("t").result) == (1, "old")

    def test_403_is_retried_by_option(self, url, opened, proxy):
        backend = opened(url + "&retry_forbidden=true")
        injected = proxy.inject(403, times=2)
        assert backend.mark_as_done("t")
        assert injected.hits == 2

    @pytest.mark.parametrize("code", [429, 449, 503])
    def test_the_servers_delay_is_obeyed(self, ready, proxy, code):
        backend = ready()
        proxy.inject(code, headers={"x-ms-retry-after-ms": "1500"})
        proxy.inject(code, headers={"x-ms-retry-after-ms": "250.5"})
        proxy.inject(code, headers={"x-ms-retry-after-ms": "soon"})
        assert backend.mark_as_done("t")
        assert backend.slept[:2] == [1.5, 0.2505]
        assert backend.slept[2] <= 0.04

    def test_a_bulk_read_that_is_throttled_goes_on_from_there(self, ready, proxy):
        backend, task_ids = ready(), [f"t{number}" for number in range(40)]
        assert all(backend.mark_as_done(task_id) for task_id in task_ids)
        proxy.requests.clear()
        backend.get_many(task_ids)
        usual = len(proxy.requests)
        proxy.inject(None, times=usual - 1)
        throttled = proxy.inject(429)
        assert all(meta.ready for meta in backend.get_many(task_ids).values())
        assert (throttled.hits, len(proxy.requests)) == (1, 2 * usual + 1)

    @pytest.mark.parametrize(
        ("answer", "unknown"), [(429, False), (449, False), (408, True), (503, True), ("cut", True)]
    )
    def test_giving_up_says_whether_the_write_may_have_landed(self, ready, proxy, answer, unknown):
        backend = ready(max_retries=2)
        injected = proxy.inject(answer, times=None)
        with pytest.raises(BackendStoreError) as raised:
            backend.mark_as_done("t")
        error = raised.value
        assert (injected.hits, error.attempts, error.transient) == (3, 3, True)
        assert error.outcome_unknown is unknown


class TestRaces:
    @pytest.mark.parametrize("answer", [408, 503, "reset"])
    @pytest.mark.parametrize("method", ["POST", "PUT"])
    def test_a_write_that_lost_its_reply_knows_its_own_record(self, ready, proxy, method, answer):
        backend = ready()
        if method == "PUT":
            backend.mark_as_started("t")
        injected = proxy.inject(answer, method=method, landed=True)
        assert backend.mark_as_done("t", "ours") is True
        assert (injected.hits, backend.get_task_meta("t").result) == (1, "ours")

    def test_a_timed_out_create_does_not_take_anothers_record_for_its_own(self, ready, proxy):
        backend, other = ready(), ready()
        proxy.inject(408, method="POST", before=lambda: other.mark_as_done("t", "theirs"))
        assert backend.mark_as_done("t", "ours") is False
        assert backend.get_task_meta("t").result == "theirs"

    @pytest.mark.parametrize(
        ("meanwhile", "outcome"),
        [
            (lambda other: other.mark_as_done("t", "theirs"), (False, "theirs", "first")),
            (lambda other: other.mark_as_retry("t", name="second"), (True, "ours", "second")),
            (lambda other: other.forget("t"), (True, "ours", None)),
        ],
        ids=["finished", "changed", "forgotten"],
    )
    def test_an_overtaken_replace_reads_again_and_decides(self, ready, proxy, meanwhile, outcome):
        backend, other = ready(), ready()
        backend.mark_as_started("t", name="first")
        proxy.inject(None, method="PUT", before=lambda: meanwhile(other))
        accepted = backend.mark_as_done("t", "ours")
        meta = backend.get_task_meta("t")
        assert (accepted, meta.result, meta.name) == outcome
        assert backend.slept == []

    @pytest.mark.parametrize(("method", "options"), [("POST", {}), ("PUT", {"if_state": "RETRY"})])
    def test_a_refusal_rests_on_a_read_that_is_held_to_the_present(
        self, ready, proxy, method, options
    ):
        ready().mark_as_done("t")
        backend = ready()
        session = {
            "x-ms-session-token": "0:1#77",
            "x-ms-documentdb-partitionkeyrangeid": "0",
            "x-ms-alt-content-path": container_of(backend).container_link,
        }
        proxy.inject(None, method=method, headers=session)
        assert backend.mark_as_started("t", **options) is False
        last, headers = proxy.requests[-1]
        assert (last, headers["x-ms-session-token"]) == ("GET", "0:1#77")

    def test_endless_conflicts_end_with_the_attempt(self, ready, proxy):
        backend = ready(attempt_timeout=1, max_retries=0)
        proxy.inject(409, times=None, method="POST")
        with pytest.raises(BackendStoreError) as raised:
            backend.mark_as_done("t")
        assert raised.value.transient


class TestConnecting:
    def test_a_wrong_key_gets_one_request_and_is_not_shown(self, url, opened, proxy, caplog):
        caplog.set_level("DEBUG")
        injected = proxy.inject(401, times=None, path="")
        backend = opened(url)
        with pytest.raises(BackendGetMetaError, match="status 401") as raised:
            backend.get_task_meta("t")
        assert injected.hits == 1
        shown = f"{raised.value} {backend!r} {backend.settings} {backend.health()} {caplog.text}"
        assert KEY not in shown
        assert quote(KEY, safe="") not in shown

    @pytest.mark.parametrize("path", ["", "/colls", "/docs"])
    def test_a_silent_server_gets_one_request_an_attempt(self, url, opened, proxy, path):
        injected = proxy.inject("silent", times=None, path=path)
        with pytest.raises(BackendGetMetaError) as raised:
            opened(url, attempt_timeout=1, max_retries=0).get_task_meta("t")
        assert (injected.hits, raised.value.transient) == (1, True)

    def test_an_attempt_stops_the_sdks_own_loop_but_not_its_failover(self, proxy):
        injected = proxy.inject(403, times=None, path="")
        east, west = (HttpRequest("GET", f"http://127.0.0.1:{proxy.port}/{r}") for r in "ew")
        attempt = deadline.start(60)
        with transport.Transport(5) as http, transport.attempt(attempt):
            assert [http.send(r).status_code for r in (east, east, west, east)] == [403] * 4
            with patch.object(attempt, "end", 0):  # noqa: SIM117
                with pytest.raises(TimeoutError, match="status 403"):
                    http.send(east)
        assert injected.hits == 2

    def test_a_refused_connection_cannot_have_written(self, server, opened):
        with pytest.raises(BackendStoreError) as raised:
            opened(server.url(free_port()), max_retries=1).mark_as_done("t")
        error = raised.value
        assert (error.attempts, error.transient, error.outcome_unknown) == (2, True, False)

    def test_threads_share_a_client_and_a_forked_child_has_its_own(self, url, opened):
        backend = opened(url)

        def child():
            backend.mark_as_started("child")
            backend.mark_as_done("child", connect.call_count)

        with patch.object(account, "CosmosClient", wraps=CosmosClient) as connect:
            assert all(together(8, lambda n: backend.mark_as_done(f"t{n}")))
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join(60)
            assert (backend.get_task_meta("child").result, connect.call_count) == (2, 1)
        with pickle.loads(pickle.dumps(backend)) as copy:
            assert copy.get_task_meta("child").result == 2

    def test_many_clients_may_meet_an_empty_account(self, url, opened):
        backends = [opened(url.replace("/results", f"/{db}")) for db in [uuid.uuid4().hex] * 8]
        assert all(together(8, lambda n: backends[n].mark_as_done(f"t{n}")))
        assert backends[0].count_by_state() == {"SUCCESS": 8}

    def test_an_existing_container_needs_no_right_to_create(self, ready, proxy, url, opened):
        ready().mark_as_done("t", 1)
        injected = proxy.inject(403, times=None, method="POST", path="/dbs")
        assert (opened(url).get_task_meta("t").result, injected.hits) == (1, 0)

    def test_creation_can_be_turned_off(self, ready):
        with pytest.raises(ConfigurationError, match=r"no container 'rb_tasks_t\w+'"):
            ready(create_schema=False)

    def test_a_container_made_by_hand_is_checked(self, client, caplog):
        database = client.create_database(uuid.uuid4().hex)
        database.create_container("rb_tasks_keyed", PartitionKey("/user"))
        database.create_container("rb_tasks", PartitionKey("/id"))
        url = f"cosmos:///{database.id}"
        with pytest.raises(ConfigurationError, match=r"partition key \['/user'\]"):
            CosmosBackend(url, client=client, namespace="keyed").get_task_meta("t")
        with CosmosBackend(url, client=client) as backend:
            assert backend.mark_as_done("t")
        assert "time to live off" in caplog.text
        # Closing the backend left the caller's client open.
        assert database.get_container_client("rb_tasks").read_item("t", "t")["state"] == "SUCCESS"

    def test_requests_for_each_call(self, ready, proxy):
        backend = ready()

        def methods(call, *args):
            proxy.requests.clear()
            call(*args)
            return [method for method, _ in proxy.requests]

        assert methods(backend._server_time, "t") == ["POST"]
        assert methods(backend.mark_as_started, "t") == ["POST"]
        assert methods(backend.mark_as_done, "t") == ["POST", "GET", "PUT"]
        assert methods(backend.get_task_meta, "t") == ["GET"]
        assert methods(backend.get_many, map(str, range(200))) == ["POST", "POST"]


def with_write_regions(proxy, *names):
    here = f"http://127.0.0.1:{proxy.port}/"
    regions = [{"name": name, "databaseAccountEndpoint": here} for name in names]
    proxy.account |= {"writableLocations": regions, "readableLocations": regions}
    proxy.account["enableMultipleWriteLocations"] = len(names) > 1


def with_consistency(proxy, level):
    proxy.account["userConsistencyPolicy"] = {"defaultConsistencyLevel": level}


class TestUnsafeAccounts:
    @pytest.mark.parametrize("call", CALLS)
    def test_several_write_regions_are_refused(self, url, opened, proxy, call):
        with_write_regions(proxy, "East", "West")
        cause = r"several write regions \(East, West\).*enableMultipleWriteLocations"
        with pytest.raises(ConfigurationError, match=cause):
            CALLS[call](opened(url))
        assert proxy.requests == []

    @pytest.mark.parametrize("query", ["", "&consistency_level=Session"])
    @pytest.mark.parametrize("level", ["Eventual", "ConsistentPrefix"])
    def test_an_account_below_session_is_refused(self, url, opened, proxy, level, query):
        with_consistency(proxy, level)
        with pytest.raises(ConfigurationError, match=f"{level}.*defaultConsistencyLevel"):
            opened(url + query).mark_as_done("t")
        assert proxy.requests == []

    @pytest.mark.parametrize("level", ["Eventual", "ConsistentPrefix"])
    def test_a_ready_client_below_session_is_refused(self, proxy, level):
        options = {"consistency_level": level, "enable_endpoint_discovery": False}
        with (
            CosmosClient(f"http://127.0.0.1:{proxy.port}/", KEY, **options) as client,
            pytest.raises(ConfigurationError, match=f"client's.*{level}.*consistency_level"),
        ):
            CosmosBackend("cosmos:///results", client=client).mark_as_done("t")

    @pytest.mark.parametrize("level", ["Session", "BoundedStaleness", "Strong"])
    def test_the_same_backend_works_once_the_account_is_mended(self, url, opened, proxy, level):
        with_consistency(proxy, "Eventual")
        backend = opened(url)
        health = backend.health(60)
        assert (health.status, "Eventual" in health.cause) == ("unhealthy", True)
        with_consistency(proxy, level)
        assert backend.mark_as_done("t")
        assert backend.health(60).warnings == ()

    def test_health_warns_of_an_account_that_is_changed_later(self, ready, proxy):
        backend = ready()
        with_write_regions(proxy, "East", "West")
        (warning,) = backend.health(60).warnings
        assert "several write regions" in warning


class TestURLs:
    def given_to_the_sdk(self, url, **settings):
        """The SDK is replaced, so nothing is contacted."""
        with patch.object(account, "CosmosClient", side_effect=LookupError) as sdk:
            backend = Backend.from_url(url, **settings)
            assert not sdk.called
            with pytest.raises(BackendGetMetaError):
                backend.get_task_meta("t")
        return sdk.call_args.kwargs

    def test_regions_pass_through_and_tls_is_the_default(self):
        query = "preferred_locations=West%20Europe,North+Europe&consistency_level=session"
        given = self.given_to_the_sdk(f"{UNUSED}/jobs?{query}")
        assert (given["url"], given["credential"]) == ("https://127.0.0.1:1/", KEY)
        assert given["preferred_locations"] == ["West Europe", "North Europe"]
        assert given["consistency_level"] == "Session"
        assert "enable_endpoint_discovery" not in given

    def test_the_key_or_a_credential_may_be_a_setting(self):
        url = "cosmos://127.0.0.1:1"
        assert self.given_to_the_sdk(url, password=KEY + "\n")["credential"] == KEY
        options = {"credential": Mock(), "preferred_locations": ["East US"]}
        assert options.items() <= self.given_to_the_sdk(url, driver_options=options).items()

    @pytest.mark.parametrize(
        ("url", "cause"),
        [
            ("cosmos://127.0.0.1:1/db", "account's key"),
            ("cosmos:///db", "one account"),
            (f"cosmos://:{KEY}@127.0.0.1:1/db", "percent-encode"),
            (UNUSED.replace("//:", "//"), "no user name"),
            (UNUSED.replace("%3D", ""), "not base64"),
            (UNUSED + "/db/container", "database's name"),
            (UNUSED + "?preferred_regions=x", "preferred_locations"),
            (UNUSED + "?multiple_write_locations=true", "no option"),
            (UNUSED + "?consistency_level=Eventual", "expected one of"),
            (UNUSED + "?retry_forbiden=true", "Did you mean 'retry_forbidden'"),
            (UNUSED + "?tls=maybe", "true or false"),
            (f"cosmos://127.0.0.1:1?credential={quote(KEY, safe='')}", "password"),
        ],
        ids=range(12),
    )
    def test_a_bad_url_is_refused_at_once(self, url, cause):
        with pytest.raises(ConfigurationError, match=cause) as raised:
            Backend.from_url(url)
        assert KEY[:12] not in str(raised.value)

    def test_a_missing_sdk_names_the_extra(self):
        code = "import sys; sys.modules['azure'] = None; import result_backends as rb; "
        code += "rb.Backend.from_url('cosmos://127.0.0.1:1')"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert 'pip install ".[cosmos]"' in done.stderr


class TestStoredFormat:
    MOMENT = 1_800_000_000_000_000
    RECORD = Record(
        *("job/1 \x00", "SUCCESS", "render", b"payload", MOMENT, MOMENT + 1, MOMENT + 2),
        *(MOMENT + 3, 2**63 - 1, 2**53 + 1),
    )
    ITEM = {  # noqa: RUF012
        "id": "_cdb4fd73707cc3143be35fda2e770b592043dffd91b5b6bde8739521b88aadb7",
        "task_id": "job/1 \x010000",
        "state": "SUCCESS",
        "name": "render",
        "created_at": 1_800_000_000_000_000,
        "evict_at": 1_800_000_090_500,
        "ttl": 92,
        "record": "AQAGZRcomIAAAAZlFyiYgAEABmUXKJiAAgAGZRcomIADf/////////8AIAAA"
        "AAAAAQAHAAZTVUNDRVNTcmVuZGVycmIzIAAAcGF5bG9hZA==",
    }

    def test_golden_record(self, backend):
        """This is format 3. It must stay what is written, and readable."""
        with patch.object(clock, "now", return_value=self.MOMENT):
            backend._write([Change(self.RECORD, 90.5)])
            stored = container_of(backend).read_item(self.ITEM["id"], self.ITEM["id"])
            assert {k: v for k, v in stored.items() if not k.startswith("_")} == self.ITEM
            assert backend._read([self.RECORD.task_id]) == [self.RECORD]

    def test_migrate_converts_old_items_wherever_it_was_stopped(self, backend, monkeypatch):
        """The items are what 46522a6 wrote."""
        proxy, ids = (
            container_of(backend),
            ["running", "passed-by", "of-a-worker", "done", "queued"],
        )
        golden = json.loads((GOLDEN / "46522a6" / "cosmos.json").read_text())["dump"]
        end = items.milliseconds() + 3_600_000
        for item in golden["items"]:
            if item["id"] in ids:
                proxy.create_item(item | {"evict_at": end, "ttl": 86_400})
        records = sorted(backend._read(ids))
        assert any(record.tags for record in records)
        put, schema = container._put, backend.rb_engine.store.schema
        monkeypatch.setattr(container, "_CONVERT_BATCH", 2)

        def put_and_stop(*args):
            assert put(*args)
            raise KeyboardInterrupt

        for _ in ids:
            with patch.object(container, "_put", put_and_stop), pytest.raises(KeyboardInterrupt):
                list(convert_old_records(backend.rb_engine))
            assert sorted(backend._read(ids)) == records
        assert schema.convert(None)[0] == 0
        for item in (proxy.read_item(key, key) for key in ids):
            assert ("facts" in item, items.converted(item), item["evict_at"]) == (False, None, end)
            assert 3000 < item["ttl"] <= 3601

    def test_the_container_lets_items_expire_and_indexes_no_payload(self, backend):
        properties = container_of(backend).read()
        assert (properties["partitionKey"]["paths"], properties["defaultTtl"]) == (["/id"], -1)
        assert properties["indexingPolicy"]["excludedPaths"][0] == {"path": "/*"}

    @pytest.mark.parametrize(("expires", "ttl"), [(None, -1), (0.2, 2), ("36500d", -1)])
    def test_the_servers_ttl_is_one_that_it_accepts(self, backend, expires, ttl):
        backend.mark_as_done("t", expires=expires)
        assert container_of(backend).read_item("t", "t")["ttl"] == ttl

    def test_ids_that_a_path_would_change_stay_apart(self, backend):
        ids = [".", "..", "a%20b", "a b", "a+b", "x" * 100, "x" * 101, items.item_id("..")]
        assert all(backend.store_many(Write(task_id, task_id, "SUCCESS") for task_id in ids))
        assert [backend.get_task_meta(task_id).result for task_id in ids] == ids

    def test_the_largest_record_fits_an_item(self, backend, proxy):
        text = "\ud800" * 255
        record = self.RECORD._replace(task_id=text, state=text[:100], name=text)
        record = record._replace(payload=bytes(items.LARGEST_PAYLOAD))
        assert backend._write([Change(record, 60)]) == [True]
        assert 2_000_000 < int(proxy.requests[-1][1]["content-length"]) < 2 * 2**20 - 1024
        with pytest.raises(ResultTooLarge):
            backend._write([Change(record._replace(payload=record.payload + b"!"), 60)])

    def test_a_foreign_item_fails_no_other(self, backend):
        backend.mark_as_done("ours", 1)
        container_of(backend).create_item({"id": "foreign", "evict_at": "never", "state": 7})
        container_of(backend).create_item(
            {"id": "cut", "task_id": "cut", "record": b64encode(b"\1").decode(), "created_at": 5}
        )
        metas = backend.get_many(["ours", "foreign", "cut"]).values()
        assert [meta.status for meta in metas] == ["SUCCESS", "UNREADABLE", "UNREADABLE"]
        assert [meta.task_id for meta in backend.list_tasks().items] == ["ours", "cut"]
        assert backend.count_by_state() == {"SUCCESS": 1}


def test_tasks_that_keep_moving_are_each_seen_once(backend):
    with moving(backend):
        for _ in range(3):
            assert_sees_all(backend)


def test_tasks_that_ended_earlier_are_counted_with_the_rest(backend):
    backend.store_many(Write(state, None, state) for state in ("SUCCESS", "STARTED"))
    with patch("result_backends.stores.cosmos.container._SKEW", -60):
        assert backend.count_by_state() == {"STARTED": 1, "SUCCESS": 1}
