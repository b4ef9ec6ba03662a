"""Backoff curves and the retry loop."""
