"""Masking the credentials in a failure that is stored or shown. docs/secrets.md has the rules."""

from __future__ import annotations

import heapq
import sys
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from result_backends.codec import credentials, plain, scanning
from result_backends.codec.error_data import NAMED_PARTS, Field, as_plain, outline
from result_backends.codec.parts import COLLECTIONS
from result_backends.codec.printing import PassThrough
from result_backends.codec.secret_texts import SecretSearch, SecretTexts
from result_backends.errors import EncodeError
from result_backends.urls import MASK

#: As from an error to its response, and from that to its request.
_REACH = 3
#: The key of ``extra`` that lists the places in ``args`` of parameters named like credentials.
MASKED_ARGS = "masked_args"
#: The key that holds a state and its whole payload, for Celery. It is never shown.
PREVIOUS = "celery_sees"
#: The key that holds what is to follow a failed task, with the arguments. It is never shown.
SEQUEL = "rerun_sequel"
#: The key of the digest of a call's arguments. It is never shown, as a short one could be guessed.
DIGEST = "arguments_digest"
_ARGUMENTS = "args", "kwargs", "labels", "rerun"
#: Gives the arguments, by name, of the task that is running. Its failure may quote them.
task_arguments: ContextVar[Callable[[], Any] | None] = ContextVar("arguments", default=None)


class Masker:
    """Masks the parts of one failure: what is named like a credential, and each quotation of it.

    A method's ``hidden`` says that its value stands under a credential's name.
    """

    def __init__(self, sources: Iterable[Any], pass_through: PassThrough) -> None:
        """``sources`` are the error and its texts, which are searched for secrets."""
        self._secrets = SecretTexts()
        self._changes = 0
        #: Masked collections by the original's id, so that a shared one is masked once.
        self._done: dict[tuple[int, bool], tuple[Any, Any]] = {}
        # Celery replaces an error that it cannot pickle with one that lacks its attributes.
        SecretSearch(self._secrets, _REACH, pass_through).through(*sources, sys.exception())
        if arguments := task_arguments.get():
            SecretSearch(self._secrets, _REACH, pass_through).through(arguments())

    def text(self, text: str) -> str:
        """Return the text with a mask in place of each credential."""
        messages = self._secrets.messages
        named = (s[:2] for s in scanning.named_in(text) if text[s.start : s.end] not in messages)
        kept, at = list[str](), 0
        for start, end in heapq.merge(named, self._secrets.quoted_in(text)):
            if start > at or not kept:
                kept.append(text[at:start])
            at = max(at, end)
        if not kept:
            return text
        self._changes += 1
        return MASK.join([*kept, text[at:]])

    def error(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Return a masked copy of an exception's data."""
        before = self._changes
        clean = {**data, "message": self.text(data["message"])}
        if "reprs" in data:
            clean["reprs"] = list(map(self.text, data["reprs"]))
        for key in data.keys() & {"args", "init"}:
            clean[key] = [self._field(field, False) for field in data[key]]
        groups = data.keys() & {"attributes", "more", "fixed", "calls"}
        keys = _credential_keys(pair for key in groups for pair in data[key].items())
        for key in groups:
            clean[key] = {n: self._field(field, n in keys) for n, field in data[key].items()}
        return clean if self._changes == before else {**clean, "masked": True}

    def _field(self, field: Field, hidden: bool) -> Field:
        kind, value = field
        match kind:
            case "value" | "repr" | "path":
                value = self.value(value, hidden)
            case "error":
                value = self.error(value)
            case "list" | "tuple":
                value = list(map(self.error, value))
            case "items":
                value = [value[0], self._fields(value[1], hidden)]
            case "subclass":
                value = [*value[:2], self._field(value[2], hidden), self._parts(value[3], False)]
            case _ if kind in NAMED_PARTS:
                value = self._parts(value, hidden)
        return [kind, value]

    def _fields(self, fields: list[Field], hidden: bool) -> list[Field]:
        items = [as_plain(*field) for field in fields]
        if credentials.are_pairs(items) and any(credentials.is_credential(i[0]) for i in items):
            return [["value", pair] for pair in self._items(items, hidden)]
        places = set(credentials.credential_places(items))
        return [self._field(field, hidden or n in places) for n, field in enumerate(fields)]

    def _parts(self, pairs: list[Any], hidden: bool) -> list[Any]:
        keys = _credential_keys(pairs)
        fields = {key: self._field(field, hidden or key in keys) for key, field in pairs}
        return [list(pair) for pair in self._with_masked_keys(fields).items()]

    def value(self, value: Any, hidden: bool = False) -> Any:
        """Return a masked copy of plain data, or the value itself if it holds no credential."""
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, (dict, *COLLECTIONS)) or plain.fields_of(value) is not None:
            return self._collection(value, hidden)
        if isinstance(value, bytes | bytearray):
            text = value.decode(errors="surrogateescape")
            clean = self.value(text, hidden)
            return value if clean is text else clean.encode(errors="surrogateescape")
        if isinstance(value, str) and (not (hidden and value) or value in self._secrets.messages):
            return self.text(value)
        self._changes += hidden
        return MASK if hidden else value

    def _collection(self, value: Any, hidden: bool) -> Any:
        if done := self._done.get((id(value), hidden)):
            self._changes += done[1] is not value
            return done[1]
        before = self._changes
        clean: Any
        self._done[id(value), hidden] = value, MASK  # where it holds itself
        if not isinstance(value, COLLECTIONS):
            named = value if isinstance(value, dict) else plain.fields_of(value) or {}
            keys = credentials.credential_keys(named)
            items = {key: self.value(item, hidden or key in keys) for key, item in named.items()}
            clean = self._with_masked_keys(items)
        else:
            kind = next(kind for kind in COLLECTIONS if isinstance(value, kind))
            clean = kind(self._items(list(value), hidden))
        clean = value if self._changes == before else clean
        self._done[id(value), hidden] = value, clean
        return clean

    def _items(self, items: list[Any], hidden: bool) -> list[Any]:
        if credentials.are_pairs(items) and not hidden:
            return [
                type(pair)((self.value(name), self.value(item, credentials.is_credential(name))))
                for pair in items
                for name, item in [pair]
            ]
        places = set(credentials.credential_places(items))
        return [self.value(item, hidden or n in places) for n, item in enumerate(items)]

    def _with_masked_keys(self, items: dict[Any, Any]) -> dict[Any, Any]:
        """Mask keys such as URLs. Two that then look alike get a number, so that both stay."""
        clean: dict[Any, Any] = {}
        for key, item in items.items():
            shown = self.text(key) if type(key) is str and not key.isalpha() else key
            is_taken = shown is not key and (shown in clean or shown in items) and shown != key
            clean[f"{shown} ({len(clean)})" if is_taken else shown] = item
        return clean


def masked_failure(
    task_id: str, value: Any, traceback: str | None, pass_through: PassThrough
) -> tuple[Any, str | None]:
    """Mask a failure that is stated as text or data, and its traceback."""
    masker = Masker([value, traceback], pass_through)
    try:
        return masker.value(value), traceback and masker.text(traceback)
    except RecursionError:
        raise EncodeError(f"cannot encode the failure of {task_id!r}: it is too deep") from None


def masked_arguments(extra: Mapping[str, Any]) -> dict[str, Any]:
    """Return an ``extra`` with a mask for each credential among a task's arguments and headers."""
    extra = {key: item for key, item in extra.items() if key not in (PREVIOUS, SEQUEL, DIGEST)}
    shown = {key: extra[key] for key in _ARGUMENTS if key in extra}
    if isinstance(args := shown.get("args"), list | tuple) and (places := extra.get(MASKED_ARGS)):
        shown["args"] = [MASK if place in places else arg for place, arg in enumerate(args)]
    masker = Masker([shown], ())
    try:
        return {**extra, **{key: masker.value(item) for key, item in shown.items()}}
    except RecursionError:
        return {**extra, **dict.fromkeys(shown, MASK)}


def masked_outline(error: BaseException) -> dict[str, str]:
    """Return what to show of an error that was read, which its writer may not have masked."""
    about = outline(error)
    message = Masker([error, about["message"]], ()).text(about["message"])
    return {"type": about["type"], "module": about["module"], "message": message}


def _credential_keys(pairs: Iterable[Any]) -> set[Any]:
    return credentials.credential_keys({key: as_plain(*field) for key, field in pairs})
