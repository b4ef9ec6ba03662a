"""The Redis store, on redis-py: one server, Sentinel or Cluster."""

from result_backends.errors import missing_driver

try:
    import redis  # noqa: F401
except ModuleNotFoundError:
    raise missing_driver("redis", "redis") from None

from result_backends.stores.redis.backend import RedisBackend

__all__ = ["RedisBackend"]
