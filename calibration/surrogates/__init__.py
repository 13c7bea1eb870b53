"""Differentiable models of the bench at one pose: patterns in, predicted frames out."""
