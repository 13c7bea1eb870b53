"""Projector drivers."""
