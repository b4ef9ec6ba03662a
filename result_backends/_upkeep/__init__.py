"""Keeping a store in order: sweeps, purges, copies and migration."""
