"""A traceback's text, in parts that a page can set apart."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from result_backends.codec.printing import abridge

_FRAME = re.compile(r'  File "(.{1,500})", line \d+(?:, in .*)?')
_LIBRARY = re.compile(r"[/\\](site-packages|dist-packages|python3\.\d+)[/\\]|^<frozen")
_LONGEST = 100_000


@dataclass
class Part:
    """Holds a frame's first line and its source, or with no ``heading`` the text between frames."""

    heading: str = ""
    in_library: bool = False
    lines: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "\n".join(self.lines).strip("\n")


class Traceback:
    """Holds a traceback's ``parts`` to show, and its whole text to copy."""

    def __init__(self, text: str) -> None:
        self.parts = _parts(abridge(text, _LONGEST))
        #: As JSON, since a browser would change the line breaks in an attribute.
        self.to_copy = json.dumps(text)


def _parts(text: str) -> list[Part]:
    """Split a traceback into its frames. Text of any other form comes out as it is."""
    parts = [Part()]
    for line in text.splitlines():
        if frame := _FRAME.fullmatch(line):
            parts.append(Part(line.strip(), bool(_LIBRARY.search(frame[1]))))
        elif parts[-1].heading and not line.startswith("    "):
            parts.append(Part(lines=[line]))
        else:
            parts[-1].lines.append(line[4:] if parts[-1].heading else line)
    return [part for part in parts if part.heading or part.text]
