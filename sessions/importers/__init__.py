"""Reads patterns and frames that were captured without labrig."""
