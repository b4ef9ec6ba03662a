"""Code that the tests and the benchmarks share. It holds no tests."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
