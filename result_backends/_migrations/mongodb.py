"""MongoDB's documents of formats 1 and 2.

Format 1 has no optional fields. Format 2 has them where format 3 does, but its ``latest`` holds the
token of the write that it describes, and is stale under any other. Neither has a ``format``, but
their writers may leave that of a newer document in place.
"""

from __future__ import annotations

from typing import Any

Document = dict[str, Any]

#: The format that ``upgraded`` gives.
_FORMAT = 3
#: An expression for ``latest``, which gives None where that is stale.
CURRENT_LATEST = {
    "$cond": [{"$eq": [{"$ifNull": ["$latest.token", "$token"]}, "$token"]}, "$latest", None]
}


def is_old(document: Document) -> bool:
    """Return whether the document needs ``upgraded``."""
    return "format" not in document or ("latest" in document and "token" in _latest(document))


def _latest(document: Document) -> Document:
    latest = document.get("latest")
    return latest if isinstance(latest, dict) else {}


def upgraded(document: Document) -> Document:
    """Return an old document as format 3 would hold it."""
    new = {**document, "format": _FORMAT}
    new.pop("latest", None)
    latest = _latest(document)
    if latest.get("token") == document.get("token"):
        # A failure without an error type had an empty one.
        fields = {name: value for name, value in latest.items() if name != "token" and value}
        if fields:
            new["latest"] = fields
    return new


def conversion(document: Document) -> tuple[Document, Document]:
    """Return the filter and the update that convert an old document, unless it has changed."""
    new = upgraded(document)
    unchanged = {
        "_id": document["_id"],
        "token": document.get("token"),
        # A rewrite keeps the token.
        "format": document.get("format"),
        "latest": document.get("latest"),
    }
    if "latest" in new:
        return unchanged, {"$set": {"format": _FORMAT, "latest": new["latest"]}}
    return unchanged, {"$set": {"format": _FORMAT}, "$unset": {"latest": ""}}
