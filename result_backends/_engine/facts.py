"""Giving a write the facts that searches go by."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Mapping
from typing import Any

from result_backends._model import (
    FAILURE,
    LONGEST_FACT,
    STARTED,
    Facts,
    Record,
    RequiredTags,
    check_text,
)
from result_backends.codec.facts import KEYS, error_type_of, latest_in
from result_backends.codec.payload import Codec

MOST_TAGS = 32


class RunExtra(dict[str, Any]):
    """An ``extra`` that also tells of its run, without storing that in the payload.

    It passes through ``store_result``, which a subclass may have given no other way in.
    """

    def __init__(
        self,
        extra: Mapping[str, Any],
        *,
        tags: tuple[str, ...] | None = None,
        starts: bool = False,
        **about: Any,
    ) -> None:
        super().__init__(extra)
        self.tags, self.starts, self.about = tags, starts, about


def this_process() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def check_tag(tag: Any) -> str:
    return check_text("a tag", tag.strip() if isinstance(tag, str) else tag, LONGEST_FACT)


def check_tags(tags: str | Iterable[str]) -> RequiredTags:
    if not isinstance(tags, Iterable) or isinstance(tags, Mapping | bytes):
        raise TypeError(f"tags is a list of strings, not {type(tags).__name__}")
    distinct: dict[str, None] = {}
    for tag in [tags] if isinstance(tags, str) else tags:
        distinct[check_tag(tag)] = None
        if len(distinct) > MOST_TAGS:
            raise ValueError(f"a task has at most {MOST_TAGS} tags")
    return RequiredTags(distinct)


def facts_for(
    record: Record,
    result: object,
    extra: Mapping[str, Any] | None,
    tags: tuple[str, ...] | None,
    reruns: bool,
    codec: Codec,
) -> Facts | None:
    """``reruns`` says whether this writer may replace a failure. None: there are no facts."""
    about = {key: extra[key] for key in KEYS.intersection(extra)} if extra else {}
    if isinstance(extra, RunExtra):
        about |= extra.about
        tags, starts = extra.tags if tags is None else tags, extra.starts
    else:
        starts = reruns and record.state == STARTED and result is None
    failed = record.state == FAILURE
    if not (about or failed or starts or tags is not None):
        return None
    if codec.redacts:
        about = {key: value and codec.redacted(key, value) for key, value in about.items()}
        tags = tags and type(tags)(_redacted_tags(tags, codec))
    latest = latest_in(error_type_of(result) if failed else None, about)
    return Facts(tags, record.updated_at if starts else None, latest)


def _redacted_tags(tags: tuple[str, ...], codec: Codec) -> Iterable[str]:
    clean = codec.redacted("tags", list(tags))
    texts = (str(tag)[:LONGEST_FACT] for tag in (clean if isinstance(clean, list) else [clean]))
    return list(dict.fromkeys(filter(None, texts)))[:MOST_TAGS]
