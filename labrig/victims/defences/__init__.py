"""Transforms that try to remove an attack from a frame before the victim sees it."""
