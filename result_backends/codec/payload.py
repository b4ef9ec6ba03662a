"""A record's payload: its result, traceback and extra, under one line that says how to read them.

``rb1 <serializer> <compression or -> <value|error> <length of the result>\\n<result><details>``

Result and details are separate documents, so that an unreadable result hides nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

from result_backends._model import OMITTED
from result_backends.codec import error_data, exceptions, formats, plain, sizes, values
from result_backends.codec.masking import Masker
from result_backends.codec.printing import abridge, printed, sketched
from result_backends.codec.redaction import Redact, Redactor
from result_backends.errors import DecodeError, EncodeError, format_size, too_large

VERSION = b"rb1"
#: What starts a payload that only names the object which holds the real one.
POINTER = b"rb1 offloaded - pointer 0\n"
_WORTH_COMPRESSING = 256
#: No more of a payload's first line is read, in case it is damaged and has no end.
_LONGEST_LINE = 1000
#: First lines are remembered for values under this size. A larger one would gain next to nothing.
_MOST_PLAIN = 4096
#: A failure above this size is abridged, so that every store can hold it.
_LARGEST_FAILURE = 512 * 1024
_TOO_DEEP = "it holds itself, or is nested too deeply (the limit is about 1,000 levels)"


class Unverified(DecodeError):
    """The record lacks the signature that this reader demands."""


@lru_cache(1024)
def _fields_of(line: bytes) -> tuple[bytes, bytes, bytes, int]:
    """The serializer, compression, kind and length in a payload's first line."""
    fields = line.split(b" ", 5)
    if fields[0] != VERSION or len(fields) != 5:
        raise ValueError("it is damaged, or was written by a newer result_backends")
    return fields[1], fields[2], fields[3], int(fields[4])


class Codec:
    def __init__(
        self,
        serializer: str,
        compression: str | None,
        accept: Iterable[str],
        limit: int,
        pass_through: tuple[type[BaseException], ...] = (),
        redact: Redact | None = None,
    ) -> None:
        self._name = serializer.encode()
        self._dumps = formats.SERIALIZERS[serializer].dumps
        #: Whether it writes a shared part out each time, so that ``sizes`` can foresee its output.
        self._repeats = serializer in ("msgpack", "json")
        self._compression = compression
        self.accept = {serializer, *accept}
        self._limit = limit
        self._pass_through = pass_through
        self._redactor = redact and Redactor(redact, pass_through)
        #: Whether it reads its own serializer alone, as it must if that verifies a signature.
        self.exclusive = False
        #: The first lines of payloads that held a msgpack value alone, by the payload's length.
        self._plain: dict[int, bytes] = {}
        self._readers: dict[bytes, Callable[[bytes], Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it for a meta, which only reads. A task system's encoder may hold a key."""
        return Codec, ("msgpack", None, self.accept, self._limit)

    @property
    def serializer(self) -> str:
        """The name of the format that it writes."""
        return self._name.decode()

    def _with(self, **changes: Any) -> Codec:
        twin = object.__new__(Codec)
        vars(twin).update(vars(self), **{"_plain": {}, "_readers": dict(self._readers), **changes})
        return twin

    @property
    def redacts(self) -> bool:
        return self._redactor is not None

    def unredacted(self) -> Codec:
        """Return a codec without ``redact``, for the library's own records, which hold only ids."""
        return self if self._redactor is None else self._with(_redactor=None)

    def redacted(self, key: str, value: Any) -> Any:
        """An item of ``extra`` after ``redact``, for a caller who is about to make text of it."""
        return self._redactor.extra({key: value})[key] if self._redactor else value

    def lenient(self) -> Codec:
        """Return a codec for showing a payload, which reads an unknown type as its stored data."""
        loads = partial(values.loads, lenient=True)
        return self._with(_readers={**self._readers, b"msgpack": loads})

    def cautious(self) -> Codec:
        """Return a codec that reads no format which could run code, for untrusted records."""
        known = formats.SERIALIZERS
        safe = {name.encode() for name in known if known[name].safe}
        return self._with(_readers={k: v for k, v in self._readers.items() if k in safe}, accept=())

    def reads(self, payload: bytes) -> bool:
        """Return whether it knows and accepts this payload's serializer."""
        name = b"".join(payload[:100].split(b" ", 2)[1:2])
        try:
            return bool(self._readers.get(name) or self._reader(name))
        except (LookupError, PermissionError, ValueError):
            return False

    def writing(self, name: str, dumps: Callable[[Any], bytes]) -> Codec:
        """A twin that writes an integration's own format. ``substitute`` gives it the reader."""
        return self._with(_name=name.encode(), _dumps=dumps, _repeats=False)

    def extend(self, fallback: values.Fallback) -> None:
        """Let an integration convert the types that the default serializer does not know."""
        self.substitute("msgpack", partial(values.dumps, fallback=fallback), values.loads)

    def substitute(
        self, name: str, dumps: Callable[[Any], bytes], loads: Callable[[bytes], Any]
    ) -> None:
        """Let an integration write and read a format with its own functions."""
        self._readers[name.encode()] = loads
        if self._name == name.encode():
            self._dumps = dumps

    def encode(
        self, task_id: str, result: Any, traceback: str | None, extra: Any, own: Any = None
    ) -> bytes:
        """``own`` is an ``extra`` of the library's, which ``redact`` does not see."""
        if traceback or isinstance(result, BaseException):
            masker = Masker([result, traceback], self._pass_through)
            traceback = traceback and masker.text(traceback)
        if redactor := self._redactor:
            if not isinstance(result, BaseException):
                result = redactor.result(task_id, result)
            traceback = traceback and redactor.text("traceback", traceback)
            extra = extra and redactor.extra(extra)
        extra = own or extra
        if isinstance(result, BaseException):
            kind = b"error"
            head, details = self._dump_failure(task_id, result, traceback, extra, masker)
        else:
            kind = b"value"
            whole = (result, extra) if extra else result
            if self._repeats and not sizes.is_tiny(whole):
                self._refuse_if_huge(task_id, whole)
            head, details = self._dump(task_id, "result", result), b""
            if extra or traceback is not None:
                details = self._dump_details(task_id, traceback, extra)
        size = len(head) + len(details)
        if size > self._limit:
            raise self._too_large(task_id, size)
        if self._compression and size >= _WORTH_COMPRESSING:
            body = formats.compress(self._compression, head + details)
            if len(body) < size:
                how = self._compression.encode()
                return b"%b %b %b %b %d\n%b" % (VERSION, self._name, how, kind, len(head), body)
        return b"%b %b - %b %d\n%b%b" % (VERSION, self._name, kind, len(head), head, details)

    def _refuse_if_huge(self, task_id: str, value: Any) -> None:
        """Refuse a huge value before it is encoded.

        One that is only a little too large passes, so that its error can give its exact size.
        """
        try:
            size = sizes.evident_size_over(value, 2 * self._limit)
        except self._pass_through:
            raise
        except Exception:
            return  # encoding it fails too, and says why
        if size:
            raise self._too_large(task_id, size, "at least ")

    def _too_large(self, task_id: str, size: int, how: str = "") -> EncodeError:
        limit = format_size(self._limit)
        mend = f"max_result_bytes is {limit}. Raise it, or store a reference to the data."
        return too_large(task_id, size, mend, how)

    def check_size(self, task_id: str, payload: bytes) -> None:
        """Raise ``ResultTooLarge`` if another writer's payload is over this codec's limit."""
        line, _, body = payload.partition(b"\n")
        try:
            compression = _fields_of(line[:_LONGEST_LINE])[1].decode()
            is_plain = compression == "-"
            size = len(body) if is_plain else formats.inflated_size(compression, body, self._limit)
        except self._pass_through:
            raise
        except Exception:
            return  # it is damaged, and each reader says so
        if size > self._limit:
            raise self._too_large(task_id, size, "" if is_plain else "at least ")

    def storable(self, value: Any) -> bool:
        size = self._stored_size(value, self._limit)
        return size is not None and size <= self._limit

    def _stored_size(self, value: Any, most: int) -> int | None:
        """Return the value's encoded size, or None unless it would come back as itself."""
        before = plain.converting.set(False)
        try:
            return (self._repeats and sizes.size_over(value, most)) or len(
                self._dump("", "", value)
            )
        except self._pass_through:
            raise
        except Exception:
            return None
        finally:
            plain.converting.reset(before)

    def _dump(self, task_id: str, part: str, value: Any) -> bytes:
        try:
            data = self._dumps(value)
            return data.encode() if isinstance(data, str) else data
        except self._pass_through:
            raise
        except Exception as exc:
            reason = _TOO_DEEP if isinstance(exc, RecursionError) else printed(str, exc)
            raise EncodeError(f"cannot encode the {part} of {task_id!r}: {reason}") from exc

    def _dump_details(self, task_id: str, traceback: str | None, extra: Any) -> bytes:
        if traceback is None and not extra:
            return b""
        return self._dump(task_id, "extra", [traceback, extra])

    def _dump_failure(
        self, task_id: str, exc: BaseException, traceback: str | None, extra: Any, masker: Masker
    ) -> tuple[bytes, bytes]:
        room, passing = min(self._limit, _LARGEST_FAILURE), self._pass_through
        characters = room // 32  # three texts, of up to 6 bytes a character
        if extra and not self.storable([extra]):
            extra = {
                key: value
                if self.storable([[value]])
                else abridge(sketched(repr, value, passing), characters)
                for key, value in extra.items()
            }
        message = error_data.outline(exc, None, passing)["message"]
        for thorough in (True, False) if len(traceback or "") <= room else ():
            try:
                describer = error_data.Describer(self._stored_size, room, passing, thorough)
                head = self._dump_error(task_id, masker.error(describer.describe(exc, message)))
                details = self._dump_details(task_id, traceback, extra)
                if len(head) + len(details) <= room:
                    return head, details
            except passing:
                raise
            except Exception:
                pass  # whatever is odd about this exception, its name and message can be kept
        message = masker.text(message)  # before it is cut, which could halve a secret
        if self._redactor:
            message = self._redactor.text("error.message", message)
        head = self._dump(task_id, "error", error_data.outline(exc, abridge(message, characters)))
        return head, self._dump_details(
            task_id, traceback and abridge(traceback, characters), extra
        )

    def _dump_error(self, task_id: str, data: dict[str, Any]) -> bytes:
        return self._dump(task_id, "error", self._redactor.error(data) if self._redactor else data)

    def result(self, task_id: str, payload: bytes) -> Any:
        try:
            body = payload.removeprefix(self._plain.get(len(payload), b""))
            if len(body) < len(payload):
                return values.loads(body)
            loads, kind, length, body = self._open(payload)
            value = loads(body[:length])
            return value if kind == b"value" else exceptions.rebuild(value, self._pass_through)
        except self._pass_through:
            raise
        except Exception as exc:
            raise self._undecodable(task_id, "result", exc) from exc

    def result_as(self, task_id: str, payload: bytes, kind: Any) -> Any:
        """Return the result as an instance of that class or annotation."""
        from result_backends.codec.rebuilding import rebuilt

        read = partial(self.result_joined, task_id, payload)
        is_labelled = payload.startswith((VERSION + b" msgpack ", VERSION + b" pickle "))
        return rebuilt(task_id, read, kind, is_labelled, self._pass_through)

    def result_joined(self, task_id: str, payload: bytes, join: values.Join) -> Any:
        """Return the result, with ``join`` making each value that other data stands for."""
        readers = {**self._readers, b"msgpack": partial(values.loads, join=join)}
        return self._with(_readers=readers).result(task_id, payload)

    def details(self, task_id: str, payload: bytes) -> tuple[str | None, dict[str, Any]]:
        """The traceback and the extra."""
        try:
            line_end = payload.find(b"\n", 0, 100) + 1
            if payload.endswith(b" - value %d\n" % (len(payload) - line_end), 0, line_end):
                return None, {}
            loads, _, length, body = self._open(payload)
            traceback, extra = loads(body[length:]) if len(body) > length else (None, None)
            if not (isinstance(traceback, str | None) and isinstance(extra, dict | None)):
                raise ValueError("it is damaged")
        except self._pass_through:
            raise
        except Exception as exc:
            raise self._undecodable(task_id, "traceback and extra", exc) from exc
        return traceback, extra or {}

    def _open(self, payload: bytes) -> tuple[Callable[[bytes], Any], bytes, int, bytes]:
        if payload == OMITTED:
            raise LookupError("it was read with payload=False. Read the task again without that")
        if payload.startswith(POINTER):
            raise LookupError(
                "it was offloaded. Set offload as its writer did; if that is set, it is lost"
            )
        line, _, body = payload.partition(b"\n")
        name, compression, kind, length = _fields_of(line[:_LONGEST_LINE])
        if self.exclusive and name != self._name:
            raise PermissionError("it is not signed")
        loads = self._readers.get(name) or self._reader(name)
        if compression != b"-":
            body = formats.decompress(compression.decode(), body, self._limit)
        elif length == len(body) < _MOST_PLAIN and (name, kind) == (b"msgpack", b"value"):
            self._plain[len(payload)] = line + b"\n"
        return loads, kind, length, body

    def _reader(self, stored_name: bytes) -> Callable[[bytes], Any]:
        name = stored_name.decode()
        serializer = formats.SERIALIZERS.get(name)
        if serializer is None:
            raise LookupError(f"its serializer {name!r} is unknown; call register_serializer()")
        if not serializer.safe and name not in self.accept:
            raise PermissionError(
                f"it was written with {name}, which can run code. If you trust every writer, "
                f"set accept=[{name!r}]"
            )
        self._readers[stored_name] = serializer.loads
        return serializer.loads

    def _undecodable(self, task_id: str, part: str, exc: Exception) -> DecodeError:
        reason = printed(str, exc) or type(exc).__name__
        kind = Unverified if self.exclusive else DecodeError
        return kind(f"cannot decode the {part} of {task_id!r}: {reason}")
