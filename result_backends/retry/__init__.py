"""Backoff curves, the retry loop, and the policy that offers it to jobs."""
