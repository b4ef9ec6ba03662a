"""Reading a list or a dict that arrives as text, as from a URL or an environment variable."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from result_backends._config.parsing import quoted


def _with_distinct_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Return the pairs as a dict. A repeated key would lose a value without a word."""
    found: dict[Any, Any] = {}
    for key, item in pairs:
        if key in found:
            raise ValueError(f"the key {quoted(key)} comes twice in {quoted(pairs)}")
        found[key] = item
    return found


def _python_literal(text: str) -> Any:
    """Return the value of a literal, in which ``null`` may stand for None. It runs no code."""
    import ast

    def value_of(node: ast.expr | None) -> Any:
        if isinstance(node, ast.Dict):
            pairs = zip(map(value_of, node.keys), map(value_of, node.values), strict=True)
            return _with_distinct_keys(list(pairs))
        if isinstance(node, ast.List | ast.Tuple):
            return list(map(value_of, node.elts))
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name) and node.id == "null":
            return None
        raise SyntaxError

    return value_of(ast.parse(text, mode="eval").body)


def _decoded(text: str) -> Any:
    import json

    try:
        return json.loads(text, object_pairs_hook=_with_distinct_keys)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except json.JSONDecodeError as exc:
        with suppress(SyntaxError, TypeError, RecursionError, MemoryError):
            return _python_literal(text)
        where = f"at {quoted(text[exc.pos : exc.pos + 30])}" if text[exc.pos :] else "at its end"
        raise ValueError(f"the JSON is wrong {where}: {exc.msg.removesuffix(' at')}") from None


def list_or_dict(text: str) -> Any:
    """Return what JSON holds, or the same in Python's spelling. Other text comes back as text.

    It may still have what a .env file leaves: a mark at the start, and quotes with any escapes.
    """
    text = text.strip().lstrip("\ufeff").strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        is_escaped = text[0] == '"' and '"' not in text[1:-1].replace('\\"', "")
        text = (_decoded(text) if is_escaped else text[1:-1]).strip()
    return _decoded(text) if text.startswith(("[", "{")) else text
