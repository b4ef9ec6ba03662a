"""An operator's retries, cancellations and deletes."""
