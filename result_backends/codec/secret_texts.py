"""The credentials that a failure holds, to be found again wherever it quotes them."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from result_backends.codec import credentials, scanning
from result_backends.codec.exceptions import attributes_of
from result_backends.codec.parts import COLLECTIONS
from result_backends.codec.printing import PassThrough

#: A shorter secret is masked only where it is named, since ordinary text is full of its like.
_SHORTEST = 4
#: A secret that is shorter than this, or twice this if it is all letters, must be a whole word.
_DISTINCT = 8
#: A longer secret is found in pieces of this length, which bounds the work at each character.
_PIECE = 32
#: So many secrets are also found where they are cut short with an ellipsis.
_MOST_ABRIDGED = 100
_MOST_VALUES, _MOST_CHARACTERS = 20_000, 2**20
_ESCAPE = re.compile(r"(?:%[0-9A-F]{2}|\\[nrt])\Z")


class SecretTexts:
    """A set of secrets, and a search for all of them that takes linear time."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()
        self._pieces: set[str] = set()
        #: The lengths of the pieces, by how they start.
        self._lengths: dict[str, set[int]] = {}
        #: What is said about a field with a credential's name, and is no secret.
        self.messages: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def add(self, secret: str, certain: bool = True) -> None:
        """Add a secret. One that is not ``certain`` counts only if it is no ordinary word."""
        is_word = len(secret) < 6 or (len(secret) < 16 and secret.replace("_", "").isalpha())
        if secret in self._secrets or secret in self.messages or (is_word and not certain):
            return
        self._secrets.add(secret)
        encoded = secret.encode(errors="replace")
        forms = {secret, unquote(secret), quote(encoded), quote(encoded, ""), quote_plus(encoded)}
        for form in forms | {repr(secret)[1:-1], repr(encoded)[2:-1], json.dumps(secret)[1:-1]}:
            self._add_pieces(form[at : at + _PIECE] for at in range(0, len(form) - _PIECE, _PIECE))
            self._add_pieces([form[-_PIECE:]])
        if len(self._secrets) <= _MOST_ABRIDGED:
            for size in range(_SHORTEST + 1, min(len(secret), _PIECE - 3)):
                self._add_pieces([secret[:size] + "...", "..." + secret[-size:]])
        # A header's scheme and a cookie's name are often left out where they are quoted.
        if part := re.match(r"[A-Za-z-]{1,20} (\S+)$|[\w.-]{1,80}=([^;\s=]+)(?:;|$)", secret):
            self.add(part[1] or part[2], certain=False)

    def _add_pieces(self, pieces: Iterable[str]) -> None:
        for piece in pieces:
            if len(piece) >= _SHORTEST:
                self._pieces.add(piece)
                self._lengths.setdefault(piece[:_SHORTEST], set()).add(len(piece))

    def add_named_in(self, text: str) -> None:
        """Add the secrets that a text gives the name of."""
        for start, end, certain in scanning.named_in(text):
            secret = text[start:end]
            if text.endswith("://", 0, start):
                user, _, password = secret.partition(":")
                secret = password or user
            self.add(secret, certain)

    def quoted_in(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each place where the text has one of the secrets."""
        lengths, pieces = self._lengths, self._pieces
        for start in range(len(text) - _SHORTEST + 1) if pieces else ():
            if sizes := lengths.get(text[start : start + _SHORTEST]):
                found = (piece for size in sizes if (piece := text[start : start + size]) in pieces)
                longest = max(found, key=len, default="")
                if longest and _stands_out(longest, text, start):
                    yield start, start + len(longest)


def _stands_out(piece: str, text: str, start: int) -> bool:
    """Return whether a match is more than a chance part of another word."""
    if len(piece) >= (2 * _DISTINCT if piece.isalpha() else _DISTINCT):
        return True
    end = start + len(piece)
    before, after = text[max(0, start - 3) : start], text[end : end + 1]
    follows_a_word = re.match(r"\w", before[-1:]) and not _ESCAPE.search(before)
    return not (follows_a_word or re.match(r"\w", after))


class SecretSearch:
    """Adds the secrets in live values to ``found``, nearest first and in bounded time.

    It reads what objects have stored, and asks for no property, which could do I/O. It goes
    through at most ``reach`` objects of unknown kinds, since those lead to the whole program.
    """

    def __init__(self, found: SecretTexts, reach: int, pass_through: PassThrough) -> None:
        self._found, self._reach, self._pass_through = found, reach, pass_through
        #: Values, each with whether it is under a credential's name, and the reach that is left.
        self._todo: deque[tuple[Any, bool, int]] = deque()
        #: It holds the values too, so that no id is used again.
        self._seen: dict[tuple[int, bool], Any] = {}
        #: These are added last, when all messages are known.
        self._secrets: list[tuple[str, bool]] = []
        self._texts: list[str] = []
        self._room, self._characters = _MOST_VALUES, _MOST_CHARACTERS
        self._validates = False

    def through(self, *values: Any) -> bool:
        """Search these values. Return False if they are too many to search them whole."""
        self._todo.extend((value, False, self._reach) for value in values)
        while self._todo:
            try:
                self._visit(*self._todo.popleft())
            except self._pass_through:
                raise
            except Exception:
                continue  # what cannot be read cannot be stored either
        for secret, certain in self._secrets:
            self._found.add(secret, certain)
        for text in self._texts:
            self._found.add_named_in(text)
        return self._room > 0 and self._characters > 0

    def _visit(self, value: Any, hidden: bool, reach: int) -> None:
        kind = type(value)
        if issubclass(kind, str | bytes | bytearray):
            self._text(value, hidden)
        elif (id(value), hidden) not in self._seen and kind not in (int, float, bool, type(None)):
            self._seen[id(value), hidden] = value
            if issubclass(kind, BaseException):
                self._error(value, hidden, reach)
            elif issubclass(kind, dict) or (issubclass(kind, Mapping) and reach == self._reach):
                self._named(dict(islice(value.items(), _MOST_VALUES)), hidden, reach)
            elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
                self._named(dict(zip(value._fields, value, strict=False)), hidden, reach)
            elif issubclass(kind, COLLECTIONS):
                self._items(list(islice(value, max(self._room, 0))), hidden, reach)
            elif kind.__name__ == "URL":
                self._text(str(value), False)
            elif reach and not issubclass(kind, type | ModuleType | FunctionType):
                is_record = hasattr(kind, "__dataclass_fields__")
                self._named(attributes_of(value), hidden and is_record, reach - 1)

    def _error(self, error: Any, hidden: bool, reach: int) -> None:
        self._validates |= type(error).__name__.endswith("ValidationError")
        attributes = attributes_of(error)
        if hidden:  # it says what is wrong with a credential, and may hold that too
            self._found.messages.update(text for text in error.args if type(text) is str)
            params = attributes.get("params")
            held = attributes | (params if type(params) is dict else {})
            for key in credentials.LABELLED:
                self._secret(held.get(key))
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for link in error.__cause__, error.__context__, *members[:100]:
            self._todo.appendleft((link, False, reach))
        self._named(attributes, False, reach)
        self._queue(error.args, False, reach)
        if type(error).__module__.startswith("pydantic_core"):  # which keeps its state in Rust
            self._queue([error.errors()], False, reach)

    def _text(self, value: Any, hidden: bool) -> None:
        text = value[: max(self._characters, 0)]
        text = str.__str__(text) if isinstance(text, str) else text.decode(errors="replace")
        self._characters -= len(text)
        if not hidden:
            self._texts.append(text)
        elif type(code := attributes_of(value).get("code")) is str:  # Django REST framework's
            self._found.messages.update((text, code))
        elif credentials.is_sentence(text) or (self._validates and " " in text):
            self._found.messages.add(text)
        else:
            self._secrets.append((text, False))

    def _named(self, items: dict[Any, Any], hidden: bool, reach: int) -> None:
        keys = credentials.credential_keys(items)
        self._queue((key for key in items if type(key) is str and "/" in key), False, reach)
        for key, item in items.items():
            if key in keys and type(item) in (str, bytes, int):
                self._secret(item)
            elif type(key) is str and key in ("headers", "_headers", "hdrs"):
                self._queue([item], hidden, self._reach if issubclass(type(item), Mapping) else 0)
            else:
                self._queue([item], hidden or key in keys, reach)

    def _items(self, items: list[Any], hidden: bool, reach: int) -> None:
        if credentials.are_pairs(items):
            self._room -= len(items)
            for name, item in items:
                self._named({name: item}, hidden, reach)
            return
        for place in credentials.credential_places(items):
            self._secret(items[place])
        self._queue(items, hidden, reach)

    def _secret(self, value: Any) -> None:
        if value and (type(value) in (str, bytes) or (type(value) is int and value < 2**256)):
            text = value.decode(errors="replace") if type(value) is bytes else str(value)
            self._secrets.append((text[: max(self._characters, _PIECE)], True))
            self._characters -= len(text)

    def _queue(self, values: Iterable[Any], hidden: bool, reach: int) -> None:
        for value in islice(values, max(self._room, 0)):
            self._room -= 1
            self._todo.append((value, hidden, reach))


def holds_secrets(values: list[Any], pass_through: PassThrough) -> bool:
    """Return whether some objects may hold a credential, at any depth."""
    found = SecretTexts()
    return not SecretSearch(found, _MOST_VALUES, pass_through).through(*values) or bool(found)
