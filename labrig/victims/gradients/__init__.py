"""Checks a victim's gradients, and replaces them where they are unusable."""
