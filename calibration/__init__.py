"""Calibration patterns, their decoding, signal analysis, and surrogates of the bench. Sees no device or session."""
