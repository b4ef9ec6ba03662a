"""Reading configuration: values given as text, URL schemes, and Celery's names."""
