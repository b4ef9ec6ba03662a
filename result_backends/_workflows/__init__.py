"""Workflows: a task and all that descend from it."""
