"""Groups, which serve Celery's chords, and the keys of its add-ons."""
