"""Tasks as people read them, for the command line, the dashboard and Django's admin."""
