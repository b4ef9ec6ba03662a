"""Threads, deadlines, fork and files."""
