"""Threads and fork."""
