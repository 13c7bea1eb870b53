"""Captures frames from a rig, and verifies them. Nothing in this package imports torch."""
