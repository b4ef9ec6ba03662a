"""An empty database on each store, which is dumped and loaded with its driver alone.

A dump is JSON data, in which bytes are Latin-1 text.
"""

import re
import socket
import sqlite3
import subprocess
import uuid
from contextlib import closing
from urllib.parse import unquote

from tests.support import cosmos_server, servers


def to_text(data):
    return data.decode("latin-1")


def to_bytes(text):
    return text.encode("latin-1")


class Database:
    """A subclass sets ``url``, and has ``dump()`` and ``load(dump)``."""

    #: The scheme, hosts and database that the name of a spool's folder is made from.
    place = None
    namespace = ""

    def __init__(self, stack, shared_server, folder):
        self.name = f"golden_{uuid.uuid4().hex[:12]}"
        self.create(stack, shared_server, folder)

    def create(self, stack, shared_server, folder):
        raise NotImplementedError

    def locate(self, scheme, port, database):
        self.place = [scheme, [f"127.0.0.1:{port}"], [database]]


class SQLite(Database):
    def create(self, stack, shared_server, folder):
        self.path = folder.resolve() / "r.db"
        self.url = f"sqlite:///{self.path}"
        self.place = ["sqlite", ["localhost:None"], [str(self.path).strip("/")]]

    def dump(self):
        with closing(sqlite3.connect(self.path)) as db:
            return list(db.iterdump())

    def load(self, statements):
        with closing(sqlite3.connect(self.path)) as db:
            db.executescript("\n".join(statements))


class PostgreSQL(Database):
    def create(self, stack, shared_server, folder):
        server = shared_server("postgresql")
        with server.client() as client:
            client.execute(f"CREATE DATABASE {self.name}")
        self.url = server.url().removesuffix("postgres") + self.name
        self.locate("postgresql", server.port, self.name)

    def dump(self):
        command = [servers.program("pg_dump"), "--inserts", "--no-owner", self.url]
        lines = subprocess.check_output(command, encoding="utf-8").split("\n")
        # What is left out is for psql, or holds for one version of the server.
        return [line for line in lines if not re.match(r"$|--|\\|SET |SELECT pg_catalog", line)]

    def load(self, lines):
        import psycopg

        with psycopg.connect(self.url) as client:
            client.execute("\n".join(lines))


class MariaDB(Database):
    kind = "mariadb"

    def create(self, stack, shared_server, folder):
        server = shared_server(self.kind)
        self.cursor = stack.enter_context(closing(server.client())).cursor()
        self.cursor.execute(f"CREATE DATABASE {self.name}")
        self.cursor.execute(f"GRANT ALL ON {self.name}.* TO tester")
        self.cursor.execute(f"USE {self.name}")
        self.url = server.url().removesuffix("results") + self.name
        self.locate("mysql", server.port, self.name)

    def _rows(self, statement):
        self.cursor.execute(statement)
        return self.cursor.fetchall()

    def _literal(self, value):
        return (
            f"X'{value.hex()}'" if isinstance(value, bytes) else self.cursor.mogrify("%s", [value])
        )

    def dump(self):
        statements = []
        for (table,) in self._rows("SHOW TABLES"):
            statements.append(self._rows(f"SHOW CREATE TABLE {table}")[0][1])
            described = self._rows(f"SHOW COLUMNS FROM {table}")
            columns = ", ".join(f"`{c[0]}`" for c in described if "GENERATED" not in c[-1])
            for row in self._rows(f"SELECT {columns} FROM {table}"):
                values = ", ".join(map(self._literal, row))
                statements.append(f"INSERT INTO {table} ({columns}) VALUES ({values})")
        return statements

    def load(self, statements):
        for statement in "SET foreign_key_checks = 0", *statements:
            self.cursor.execute(statement)


class MySQL(MariaDB):
    kind = "mysql"


class MongoDB(Database):
    def create(self, stack, shared_server, folder):
        server = shared_server("mongodb")
        client = stack.enter_context(server.client())
        stack.callback(client.drop_database, self.name)
        self.db = client[self.name]
        self.url = server.url().removesuffix("results") + self.name
        self.locate("mongodb", server.port, self.name)

    def dump(self):
        import bson

        return {
            name: {
                "indexes": [index.copy() for index in self.db[name].list_indexes()],
                "documents": [to_text(bson.encode(each)) for each in self.db[name].find()],
            }
            for name in sorted(self.db.list_collection_names())
        }

    def load(self, collections):
        import bson

        for name, collection in collections.items():
            self.db.command("createIndexes", name, indexes=collection["indexes"])
            if documents := [bson.decode(to_bytes(each)) for each in collection["documents"]]:
                self.db[name].insert_many(documents)


class Redis(Database):
    def create(self, stack, shared_server, folder):
        server = servers.started(stack, servers.Redis())
        self.client = stack.enter_context(server.client())
        self.url = server.url()
        self.locate("redis", server.port, "0")

    def _value(self, kind, key):
        if kind == "hash":
            return {to_text(k): to_text(v) for k, v in self.client.hgetall(key).items()}
        if kind == "zset":
            return {to_text(k): v for k, v in self.client.zrange(key, 0, -1, withscores=True)}
        return to_text(self.client.get(key))

    def dump(self):
        keys = []
        for key in sorted(self.client.keys()):
            kind, ttl = self.client.type(key).decode(), self.client.pttl(key)
            keys.append([to_text(key), kind, ttl, self._value(kind, key)])
        return keys

    def load(self, keys):
        for name, kind, ttl, value in keys:
            key = to_bytes(name)
            if kind == "hash":
                self.client.hset(key, mapping={to_bytes(k): to_bytes(v) for k, v in value.items()})
            elif kind == "zset":
                self.client.zadd(key, {to_bytes(k): score for k, score in value.items()})
            else:
                self.client.set(key, to_bytes(value))
            if ttl > 0:
                self.client.pexpire(key, ttl)


class RedisWithIndex(Redis):
    namespace = "shop"

    def create(self, stack, shared_server, folder):
        super().create(stack, shared_server, folder)
        self.url += f"?index=true&namespace={self.namespace}"


class Memcached(Database):
    def create(self, stack, shared_server, folder):
        import pymemcache

        # Its crawler can miss a key that the other thread is moving between lists.
        server = servers.started(stack, servers.Memcached("-o", "no_lru_maintainer"))
        self.address = "127.0.0.1", server.port
        client = pymemcache.Client(self.address, default_noreply=False)
        self.client = stack.enter_context(closing(client))
        self.url = server.url()
        self.locate("memcached", server.port, "")

    def dump(self):
        with socket.create_connection(self.address, 30) as link, link.makefile() as lines:
            link.sendall(b"lru_crawler metadump all\r\n")
            keys = [unquote(line.split()[0][4:]) for line in iter(lines.readline, "END\n")]
        return {key: to_text(value) for key, value in self.client.get_many(sorted(keys)).items()}

    def load(self, values):
        for key, value in values.items():
            self.client.set(key, to_bytes(value))


class Cosmos(Database):
    def create(self, stack, shared_server, folder):
        from azure.cosmos import CosmosClient

        server = servers.started(stack, cosmos_server.Cosmos())
        port = stack.enter_context(cosmos_server.Proxy(server.port)).port
        address = f"http://127.0.0.1:{port}/"
        client = CosmosClient(address, cosmos_server.KEY, enable_endpoint_discovery=False)
        self.client = stack.enter_context(client)
        self.url = server.url(port)
        self.locate("cosmos", port, "results")

    def dump(self):
        def without_system_fields(item):
            return {name: value for name, value in item.items() if not name.startswith("_")}

        container = self.client.get_database_client("results").get_container_client("rb_tasks")
        items = container.query_items("SELECT * FROM c", enable_cross_partition_query=True)
        return {
            "container": without_system_fields(container.read()),
            "items": list(map(without_system_fields, items)),
        }

    def load(self, dump):
        from azure.cosmos import PartitionKey

        properties = dump["container"]
        container = self.client.create_database("results").create_container(
            properties["id"],
            PartitionKey(*properties["partitionKey"]["paths"]),
            indexing_policy=properties["indexingPolicy"],
            default_ttl=properties["defaultTtl"],
        )
        for item in dump["items"]:
            container.create_item(item)


DATABASES = {
    "sqlite": SQLite,
    "postgresql": PostgreSQL,
    "mariadb": MariaDB,
    "mysql": MySQL,
    "mongodb": MongoDB,
    "redis": Redis,
    "redis-index": RedisWithIndex,
    "memcached": Memcached,
    "cosmos": Cosmos,
}
