"""Errors from before a request was sent, after which a write has certainly not landed."""

from __future__ import annotations


def mark_unsent(exc: BaseException) -> None:
    exc._unsent = True  # type: ignore[attr-defined]


def unsent(exc: BaseException) -> bool:
    return getattr(exc, "_unsent", False)
