"""Errors from before a request was sent, after which a write has certainly not landed."""

from __future__ import annotations

_MARK = "_unsent"


def mark_unsent(exc: BaseException) -> None:
    vars(exc)[_MARK] = True


def unsent(exc: BaseException) -> bool:
    return _MARK in vars(exc)
