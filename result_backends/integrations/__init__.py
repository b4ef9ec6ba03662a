"""Adapters for task systems, one module or package each."""
