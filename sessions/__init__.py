"""Plans, capture, the pipeline, the session directory, scoring and reports."""
