"""Earlier releases, each installed from this repository's history into a venv of its own."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support import ROOT

#: Each release's commit, and the storage format that it writes.
FORMATS = {"a09005b": 1, "46522a6": 2}
_EXTRAS = "redis,mongodb,postgresql,mysql,memcached,cosmos,celery,offload"


@dataclass(frozen=True)
class Release:
    commit: str
    python: Path

    @property
    def format(self):
        return FORMATS[self.commit]

    def write_sample(self, url, folder):
        """Store the sample, with its objects and spool in ``folder``."""
        self._run_sample("write", url, folder)

    def read_sample(self, url, folder):
        return json.loads(self._run_sample("read", url, folder))

    def _run_sample(self, action, url, folder):
        program = Path(__file__).with_name("sample.py")
        # -I keeps this checkout's package off the path.
        command = [self.python, "-I", program, action, str(self.format), url, folder]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, done.stderr
        return done.stdout


def install(commit, folder):
    """Install a release in an empty folder, or skip the test if the history lacks it."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {commit}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    uv, python = find_uv_bin(), folder / "venv/bin/python"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, folder / "venv"], check=True)
    wanted = f"{folder}[{_EXTRAS}]", "pandas", "pytest"
    subprocess.run([uv, "pip", "install", "-q", "--python", python, *wanted], check=True)
    return Release(commit, python)
