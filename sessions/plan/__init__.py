"""A plan says what a session does. Nothing in this package imports torch."""
