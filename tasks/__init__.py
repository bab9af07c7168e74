"""One thin, retryable Prefect task a stage."""
