"""Stores that wrap other stores. Each is present only where it is configured."""
