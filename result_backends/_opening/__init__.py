"""Opening the backend that a URL or a mapping of settings names."""
