"""Runs: one worker's go at one task, from its start to its outcome.

``Run`` makes all of a run's writes, for ``claim``, ``Tracker`` and every adapter. ``RunningTask``
is its public face, and each process's ``Keeper`` renews the leases.
"""
