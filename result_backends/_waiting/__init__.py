"""Waiting for tasks: one watcher in each process reads for all of its waiters."""
