"""Giving labels to users' names and states, of which there may be any number."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

#: The label of whatever has none of its own.
OTHER = "(other)"


class Labels:
    """Chooses up to ``most`` texts to be labels, besides the ``fixed`` ones."""

    def __init__(self, most: int, fixed: Iterable[str] = ()) -> None:
        self._most, self._fixed = most, frozenset(fixed)
        self._chosen = frozenset[str]()

    def choose(self, counts: Mapping[str, int]) -> None:
        """Give the free places to the commonest texts.

        A text keeps its place for as long as it is counted, so that no series comes and goes.
        """
        texts = counts.keys() - self._fixed - {OTHER}
        ranked = sorted(texts, key=lambda text: (text not in self._chosen, -counts[text], text))
        self._chosen = frozenset(ranked[: self._most])

    def of(self, text: str) -> str:
        """Return a text's label. Only a lone surrogate is rewritten, as UTF-8 has none."""
        if text in self._chosen or text in self._fixed:
            return text.encode(errors="backslashreplace").decode()
        return OTHER
