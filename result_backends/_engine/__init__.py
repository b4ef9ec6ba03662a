"""The engine, and the interface of the stores below it."""
