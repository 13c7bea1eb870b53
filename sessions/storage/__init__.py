"""The session directory on disk. docs/format.md describes it. Nothing in this package imports torch."""
