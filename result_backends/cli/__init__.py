"""The ``result-backends`` command."""

from result_backends.cli.app import main

__all__ = ["main"]
