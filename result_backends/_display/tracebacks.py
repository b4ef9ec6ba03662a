"""A traceback's text, in parts that a page can set apart."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_FRAME = re.compile(r'  File "(.{1,500})", line (\d+)(?:, in (.*))?')
_LIBRARY = re.compile(r"[/\\](site-packages|dist-packages|python3\.\d+)[/\\]|^<frozen")


@dataclass
class Part:
    """Holds a frame with its source, or with no ``file`` the text between frames."""

    file: str | None = None
    line: str | None = None
    function: str | None = None
    lines: list[str] = field(default_factory=list)

    @property
    def in_library(self) -> bool:
        return bool(self.file and _LIBRARY.search(self.file))

    @property
    def text(self) -> str:
        return "\n".join(self.lines).strip("\n")


def parts_of_traceback(text: str) -> list[Part]:
    """Split a traceback into its frames. Text of any other form comes out as it is."""
    parts = [Part()]
    for line in text.splitlines():
        if frame := _FRAME.fullmatch(line):
            parts.append(Part(frame[1], frame[2], frame[3]))
        elif parts[-1].file and not line.startswith("    "):
            parts.append(Part(lines=[line]))
        else:
            parts[-1].lines.append(line[4:] if parts[-1].file else line)
    return [part for part in parts if part.file or part.text]
