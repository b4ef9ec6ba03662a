"""Storing a task on Redis as format 2 did. tests/release/golden/ has the release's own records."""

import struct

import msgpack

from result_backends._model import new_record
from result_backends.stores.redis.keys import key_beside


def facts_key(key):
    return key_beside(key, b"rb:group:f")


def store(client, key, result="", state="STARTED", ttl=1000, tag="a"):
    """Store a task with a tag, whose worker is "w", in one step where the client allows it."""
    payload = b'rb1 json - value %d\n"%b"' % (len(result) + 2, result.encode())
    record = new_record("", state, payload, ttl)
    times = record.created_at, 0, record.updated_at, record.expires_at or 0
    tokens, tags = (record.first_token, record.token), msgpack.packb([tag])
    value = struct.pack(">B6q2H", 1, *times, *tokens, len(state), 0) + state.encode() + payload
    facts = struct.pack(">3qH", *tokens, 0, len(tags)) + tags + msgpack.packb(["w", "q", 1, None])
    pipeline = client.pipeline()
    pipeline.set(key, value, ex=ttl)
    pipeline.set(facts_key(key), facts, ex=ttl)
    pipeline.execute()
