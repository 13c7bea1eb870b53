"""Errors, settings, the registry, poses, images and file I/O. Nothing in this package imports torch."""
