"""Finding, listing and counting tasks."""
