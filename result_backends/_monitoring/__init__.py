"""Figures for a monitoring system, read from the store at a bounded cost."""
