"""Adding to a task's journal, reading it, and following it."""
