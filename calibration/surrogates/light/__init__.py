"""The light model: a compact physical surrogate that is fitted by least squares."""
