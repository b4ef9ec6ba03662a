"""Leases tell a living run from a dead one, on any store, with internal records alone.

A run's *marker* names its holder, and lasts as long as the task. The holder's *sign of life* lasts
for one lease, by the store's clock. A process's runs share one sign, so one write renews them.
"""
