import subprocess
import sys

import pytest

from tests.support.workers import ROOT

EXPECTED = {
    "track_jobs": ["SUCCESS on try 2: 1229", "FAILURE on try 1: ValueError", "still 1229"],
    "dramatiq_results": ["2.0", "actor raised ZeroDivisionError", "FAILURE, named divide"],
    "taskiq_results": ["SUCCESS: 2.0", "divide is FAILURE: ZeroDivisionError", "meta='1 by 0'"],
}


@pytest.mark.parametrize("store", [None, "redis"])
@pytest.mark.parametrize("name", EXPECTED)
def test_an_example_prints_its_outcomes(name, store, url_of, tmp_path):
    command = [
        sys.executable,
        ROOT / "examples" / f"{name}.py",
        *([url_of(store)] if store else []),
    ]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert [line for line in EXPECTED[name] if line not in output] == []
