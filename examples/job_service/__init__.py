"""A job service on FastAPI and Celery. See README.md."""
