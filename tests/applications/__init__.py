"""Real packages from PyPI that use more of a Celery backend than ``AsyncResult`` does."""
