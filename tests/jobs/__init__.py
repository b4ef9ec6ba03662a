"""Retry policies, curves, tracking, and the Dramatiq and Taskiq backends."""
