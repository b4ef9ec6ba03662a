"""``str`` and ``repr`` for values that may be huge, or raise."""

from __future__ import annotations

import reprlib
from collections import deque
from collections.abc import Callable
from typing import Any

from result_backends.codec.sizes import size_over

PassThrough = tuple[type[BaseException], ...]

#: No stored failure has room for more characters than this.
_LONGEST = 512 * 1024
_PRINTS_ITS_ARGS = {
    *(BaseException.__str__, KeyError.__str__, OSError.__str__),
    *(BaseException.__repr__, BaseExceptionGroup.__repr__),
}


class _Briefly(reprlib.Repr):
    def repr_instance(self, x: Any, level: int) -> str:
        if isinstance(x, BaseException):
            return type(x).__name__ + self.repr_tuple(x.args, level)
        for base in dict, list, tuple, set, frozenset, deque:
            if isinstance(x, base):
                return self.repr1(base(x), level)
        return super().repr_instance(x[:200] if isinstance(x, bytes | bytearray) else x, level)


_briefly = _Briefly()
_briefly.maxlevel, _briefly.maxstring, _briefly.maxother = 3, 200, 200


def printed(show: Callable[[Any], str], value: Any, pass_through: PassThrough = ()) -> str:
    """``str`` or ``repr`` that cannot fail."""
    try:
        return str.__str__(show(value))
    except pass_through:
        raise
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def sketched(show: Callable[[Any], str], value: Any, pass_through: PassThrough = ()) -> str:
    """``printed``, but only the first few items of a value that is too large to print."""

    def whole_or_part(value: Any) -> str:
        if not is_too_large_to_print(show, value):
            return show(value)
        return _briefly.repr(value.args if isinstance(value, BaseException) else value)

    return printed(whole_or_part, value, pass_through)


def is_too_large_to_print(show: Callable[[Any], str], value: Any) -> bool:
    """Return whether Python's own printing of it would be too large.

    A class's own method is trusted to end.
    """
    if isinstance(value, BaseException):
        if getattr(type(value), f"__{show.__name__}__") not in _PRINTS_ITS_ARGS:
            return False
        value = value.args[0] if len(value.args) == 1 else value.args
    return not isinstance(value, str) and size_over(value, _LONGEST, repr) is not None


def abridge(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]} [{len(text) - 2 * half} characters cut] {text[len(text) - half :]}"
